#include "rows/scan.h"

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace varlen {
namespace {

// Stops are a few dozen bytes apart in real text, so AVX-512's width would gain nothing.
#ifdef __AVX2__
constexpr int kWidth = 32;
#else
constexpr int kWidth = 16;
#endif
using Bytes = signed char __attribute__((vector_size(kWidth)));

// The first lane that is set, or kWidth.
int first_set(Bytes lanes) {
#if defined(__AVX2__)
  return static_cast<int>(_tzcnt_u32(_mm256_movemask_epi8(reinterpret_cast<__m256i>(lanes))));
#elif defined(__x86_64__)
  return __builtin_ctz(_mm_movemask_epi8(reinterpret_cast<__m128i>(lanes)) | 1 << kWidth);
#else
  uint64_t halves[2];
  std::memcpy(halves, &lanes, kWidth);
  if (halves[0] != 0) return __builtin_ctzll(halves[0]) / 8;
  return halves[1] != 0 ? 8 + __builtin_ctzll(halves[1]) / 8 : kWidth;
#endif
}

}  // namespace

template <>
const char* find_unusual<kCpuLevel>(const char* at, const char* end, char a, char b) {
  for (; end - at >= kWidth; at += kWidth) {
    Bytes bytes;
    std::memcpy(&bytes, at, kWidth);
    // As signed bytes, those beyond ASCII are below the space too.
    const int lane = first_set((bytes < ' ') | (bytes == static_cast<signed char>(a)) |
                               (bytes == static_cast<signed char>(b)));
    if (lane < kWidth) return at + lane;
  }
  while (at != end && static_cast<signed char>(*at) >= ' ' && *at != a && *at != b) ++at;
  return at;
}

}  // namespace varlen
