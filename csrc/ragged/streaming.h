// Stores that go round the CPU's caches. An ordinary store first reads its line from memory, which
// more than doubles the time to write a large result that is not in the cache already.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/lanes.h"

namespace varlen::ragged {
inline namespace VARLEN_LANES {

// A smaller result fits a 32 MB cache beside its source, and is better left there for the next op.
// Rows must be whole cache lines.
inline bool is_worth_streaming(const void* target, int64_t rows, int64_t row_bytes) {
  return rows * row_bytes > (12 << 20) && (reinterpret_cast<int64_t>(target) | row_bytes) % 64 == 0;
}

// Copies at most one vector. `to` is aligned to kBytes.
template <int64_t kBytes>
VARLEN_INLINE void stream(char* to, const char* from) {
#ifdef VARLEN_X86_LANES
  if constexpr (kBytes == 16) {
    return _mm_stream_si128(reinterpret_cast<__m128i*>(to),
                            _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
#endif
#ifdef __AVX2__
  if constexpr (kBytes == 32) {
    return _mm256_stream_si256(reinterpret_cast<__m256i*>(to),
                               _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
#endif
#ifdef __AVX512F__
  if constexpr (kBytes == 64) {
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
  }
#endif
  std::memcpy(to, from, kBytes);
}

// Until this, other threads may not see what this one has streamed.
VARLEN_INLINE void finish_streaming() {
#ifdef VARLEN_X86_LANES
  _mm_sfence();
#endif
}

}  // namespace VARLEN_LANES
}  // namespace varlen::ragged
