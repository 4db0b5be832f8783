#include "collate/kernels.h"

#include <array>
#include <cstring>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace varlen {
namespace {

constexpr int kWidth = kCpuLevel == CpuLevel::avx512 ? 8 : kCpuLevel == CpuLevel::avx2 ? 4 : 2;
constexpr int kLine = 8;  // The values in a cache line.
using Lanes [[gnu::vector_size(8 * kWidth)]] = int64_t;

void put(int64_t* out, Lanes values) { std::memcpy(out, &values, sizeof(values)); }

Lanes ramp_from(int64_t first, int64_t step) {
  Lanes values;
  for (int i = 0; i < kWidth; ++i) values[i] = first + i * step;
  return values;
}

template <class Id>
int64_t widen_one(const std::byte* stored, int64_t at) {
  Id id;
  std::memcpy(&id, stored + at * sizeof(Id), sizeof(Id));
  return id;
}

// GCC widens in two steps, with shuffles in between, unless it is given the instruction.
template <class Id>
Lanes widen(const std::byte* stored, int64_t at) {
#ifdef __AVX2__
  const std::byte* from = stored + at * sizeof(Id);
  const auto* half = reinterpret_cast<const __m128i_u*>(from);
  constexpr bool kShort = std::is_same_v<Id, uint16_t>;
#ifdef __AVX512F__
  const auto* whole = reinterpret_cast<const __m256i_u*>(from);
  // The unmasked forms trip GCC 12's -Wuninitialized.
  return Lanes(kShort ? _mm512_maskz_cvtepu16_epi64(0xff, _mm_loadu_si128(half))
                      : _mm512_maskz_cvtepi32_epi64(0xff, _mm256_loadu_si256(whole)));
#else
  return Lanes(kShort ? _mm256_cvtepu16_epi64(_mm_loadl_epi64(half))
                      : _mm256_cvtepi32_epi64(_mm_loadu_si128(half)));
#endif
#else
  return Lanes{widen_one<Id>(stored, at), widen_one<Id>(stored, at + 1)};
#endif
}

// Covers `count` values, at least kLine, with calls of write_line(at). A store across two cache
// lines costs double, and samples are too short for scalar loops at their ends. So the middle calls
// are aligned, and the first and the last overlap them.
template <class Body>
[[gnu::always_inline]] inline void for_lines(const int64_t* out, int64_t count,
                                             const Body& write_line) {
  write_line(0);
  const auto aligned = static_cast<int64_t>(kLine - reinterpret_cast<uintptr_t>(out) / 8 % kLine);
  for (int64_t at = aligned; at < count - kLine; at += kLine) write_line(at);
  write_line(count - kLine);
}

template <class Id>
void write_all(const std::byte* stored, int64_t count, TokenOutputs out) {
  const int64_t first = out.counts ? 0 : 1;
  const int64_t step = out.counts ? 1 : 0;
  if (count < kLine) {
    for (int64_t i = 0; i < count; ++i) {
      out.ids[i] = out.labels[i] = widen_one<Id>(stored, i);
      out.ramp[i] = first + i * step;
    }
    return;
  }
  const Lanes start = ramp_from(first, step);
  for_lines(out.ids, count, [&](int64_t at) {
    Lanes ids[kLine / kWidth];
    for (int i = 0; i < kLine; i += kWidth) ids[i / kWidth] = widen<Id>(stored, at + i);
    for (int i = 0; i < kLine; i += kWidth) put(out.ids + at + i, ids[i / kWidth]);
    for (int i = 0; i < kLine; i += kWidth) put(out.labels + at + i, ids[i / kWidth]);
    const Lanes ramp = start + at * step;
    for (int i = 0; i < kLine; i += kWidth) put(out.ramp + at + i, ramp + i * step);
  });
}

}  // namespace

template <>
void write_ramp<kCpuLevel>(int64_t* out, int64_t count, int64_t first, int64_t step) {
  if (count < kLine) {
    for (int64_t i = 0; i < count; ++i) out[i] = first + i * step;
    return;
  }
  const Lanes start = ramp_from(first, step);
  for_lines(out, count, [&](int64_t at) {
    const Lanes ramp = start + at * step;
    for (int i = 0; i < kLine; i += kWidth) put(out + at + i, ramp + i * step);
  });
}

template <>
void write_tokens<kCpuLevel>(const std::byte* stored, bool wide, int64_t count,
                             const TokenOutputs& out) {
  wide ? write_all<int32_t>(stored, count, out) : write_all<uint16_t>(stored, count, out);
}

template <>
uint64_t choose_positions<kCpuLevel>(uint64_t key, uint32_t first, uint64_t threshold) {
  if (threshold >> 32 != 0) return ~uint64_t{0};
  // MurmurHash3's 32-bit finalizer, with half of the key before each multiplication.
  std::array<uint8_t, 64> chosen;
  for (uint32_t i = 0; i < 64; ++i) {
    uint32_t hash = (first + i) * 0x9e3779b9U + static_cast<uint32_t>(key);
    hash = (hash ^ (hash >> 16)) * 0x85ebca6bU;
    hash = (hash ^ (hash >> 13) ^ static_cast<uint32_t>(key >> 32)) * 0xc2b2ae35U;
    chosen[i] = (hash ^ (hash >> 16)) < static_cast<uint32_t>(threshold) ? 1 : 0;
  }
  uint64_t bits = 0;
  for (int i = 0; i < 64; i += 8) {
    uint64_t bytes;
    std::memcpy(&bytes, &chosen[i], sizeof(bytes));
    // The product's top byte gathers the low bit of each byte.
    bits |= (bytes * 0x0102040810204080 >> 56) << i;
  }
  return bits;
}

}  // namespace varlen
