#include "plan/argsort.h"

#include <limits>
#include <numeric>

#include "base/error.h"

namespace varlen {

std::vector<uint32_t> argsort(std::span<const uint64_t> keys) {
  require(keys.size() <= std::numeric_limits<uint32_t>::max(), "cannot sort ", keys.size(),
          " sequences at once");
  constexpr int kDigitBits = 12;
  constexpr uint64_t kDigitMask = (1 << kDigitBits) - 1;

  uint64_t used_bits = 0;
  for (uint64_t key : keys) used_bits |= key;
  std::vector<uint32_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0U);
  std::vector<uint32_t> next(keys.size());
  for (int shift = 0; shift < 64 && used_bits >> shift != 0; shift += kDigitBits) {
    std::vector<uint32_t> starts(kDigitMask + 1);
    for (uint64_t key : keys) ++starts[key >> shift & kDigitMask];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0U);
    for (uint32_t index : order) next[starts[keys[index] >> shift & kDigitMask]++] = index;
    order.swap(next);
  }
  return order;
}

}  // namespace varlen
