#pragma once

#include <cstdint>

#include "base/portable.h"

namespace varlen::ragged {

// The last index in [low, high] whose entry is at most `value`, or `low`. Entries never fall.
VARLEN_INLINE int64_t last_at_most(const int64_t* entries, int64_t value, int64_t low,
                                   int64_t high) {
  while (low < high) {
    const int64_t middle = (low + high + 1) >> 1;
    if (entries[middle] <= value) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

}  // namespace varlen::ragged
