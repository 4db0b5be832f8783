#include "collate/kernels.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace varlen {
namespace {

// At -O3 this becomes the level's widening moves.
template <class Id>
[[gnu::always_inline]] inline void widen_run(const std::byte* __restrict stored, int64_t begin,
                                             int64_t count, int64_t* __restrict ids,
                                             int64_t* __restrict labels) {
#pragma GCC unroll 1
  for (int64_t i = 0; i < count; ++i) {
    Id id;
    std::memcpy(&id, stored + (begin + i) * sizeof(Id), sizeof(Id));
    ids[begin + i] = labels[begin + i] = id;
  }
}

// Samples are short, so a scalar tail would be much of the work. Instead the last run overlaps the
// one before it.
template <class Id>
void widen(const std::byte* stored, int64_t count, int64_t* ids, int64_t* labels) {
  constexpr int64_t kRun = 16;
  if (count < kRun) return widen_run<Id>(stored, 0, count, ids, labels);
  for (int64_t at = 0; at < count; at += kRun) {
    widen_run<Id>(stored, std::min(at, count - kRun), kRun, ids, labels);
  }
}

}  // namespace

template <>
void write_ramp<kCpuLevel>(int64_t* out, int64_t count, int64_t first, int64_t step) {
  constexpr int kWidth = kCpuLevel == CpuLevel::avx512 ? 8 : kCpuLevel == CpuLevel::avx2 ? 4 : 2;
  using Vector [[gnu::vector_size(8 * kWidth)]] = int64_t;
  if (count < kWidth) {
    for (int64_t i = 0; i < count; ++i) out[i] = first + i * step;
    return;
  }
  Vector start;
  for (int i = 0; i < kWidth; ++i) start[i] = first + i * step;
  Vector values = start;
  for (int64_t i = 0; i < count - kWidth; i += kWidth, values += kWidth * step) {
    std::memcpy(out + i, &values, sizeof(values));
  }
  // The last store overlaps the one before it, in place of a scalar tail.
  values = start + (count - kWidth) * step;
  std::memcpy(out + count - kWidth, &values, sizeof(values));
}

template <>
void widen_twice<kCpuLevel>(const std::byte* stored, bool wide, int64_t count, int64_t* ids,
                            int64_t* labels) {
  wide ? widen<int32_t>(stored, count, ids, labels) : widen<uint16_t>(stored, count, ids, labels);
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
