#pragma once

#include <cstdint>
#include <cstring>

#include "base/portable.h"

namespace varlen::ragged {

// Copies fewer than 2 * kPiece bytes, as two pieces that may overlap.
template <int64_t kPiece>
VARLEN_INLINE void copy_short(char* to, const char* from, int64_t bytes) {
  if (bytes >= kPiece) {
    std::memcpy(to, from, kPiece);
    std::memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
  } else if constexpr (kPiece > 1) {
    copy_short<kPiece / 2>(to, from, bytes);
  }
}

}  // namespace varlen::ragged
