#include "collate/kernels.h"

namespace varlen {

void fill_ramp(int64_t* out, int64_t count, int64_t first, int64_t step) {
  with_cpu_level([&](auto level) { write_ramp<level()>(out, count, first, step); });
}

}  // namespace varlen
