// Wide loads along a row, and sums over a block, for the *.cu files of this folder.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "base/cuda.cuh"
#include "base/lanes_memory.h"

namespace varlen {

inline constexpr int kWarp = 32;

// N neighbouring values, widened, and moved with as few instructions as their size allows.
template <class S, int N>
struct Pack {
  S values[N];

  template <class T>
  struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Raw {
    T values[N];
  };

  template <class T>
  __device__ __forceinline__ static Pack at(const T* source) {
    const Raw<T> raw = *reinterpret_cast<const Raw<T>*>(source);
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.values[i] = widen(raw.values[i]);
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void put(T* target) const {
    Raw<T> raw;
#pragma unroll
    for (int i = 0; i < N; ++i) raw.values[i] = narrow<T>(values[i]);
    if constexpr (sizeof raw % sizeof(uint4) == 0) {
      uint4 words[sizeof raw / sizeof(uint4)];
      memcpy(words, &raw, sizeof raw);
      auto* place = reinterpret_cast<uint4*>(target);
#pragma unroll
      for (const uint4& word : words) store_words(place++, word);
    } else {
      *reinterpret_cast<Raw<T>*>(target) = raw;
    }
  }

  __device__ __forceinline__ S& operator[](int i) { return values[i]; }
  __device__ __forceinline__ S operator[](int i) const { return values[i]; }
};

// Calls body with the pack size: 8 where rows `stride` elements apart from `bases` allow it,
// else 1.
template <class Body>
void with_pack_size(int64_t stride, std::initializer_list<const void*> bases, Body body) {
  bool aligned = stride % 8 == 0;
  for (const void* base : bases) aligned = aligned && reinterpret_cast<uintptr_t>(base) % 16 == 0;
  if (aligned) return body(std::integral_constant<int, 8>{});
  body(std::integral_constant<int, 1>{});
}

struct Add {
  template <class S>
  __device__ S operator()(S a, S b) const {
    return a + b;
  }
};

template <class S, class Join = Add>
__device__ __forceinline__ S fold_warp(S x, Join join = {}) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    x = join(x, __shfl_xor_sync(~0U, x, distance));
  }
  return x;
}

// Every thread gets the result. `slots` is shared, has kWarp entries, and serves one call only.
template <class S, class Join = Add>
__device__ __forceinline__ S fold_block(S x, S* slots, S identity = 0, Join join = {}) {
  const unsigned lane = threadIdx.x % kWarp;
  x = fold_warp(x, join);
  if (lane == 0) slots[threadIdx.x / kWarp] = x;
  __syncthreads();
  return fold_warp(lane < blockDim.x / kWarp ? slots[lane] : identity, join);
}

// A block size that gives each of `packs` a thread, as far as `most` threads go.
inline unsigned threads_for(int64_t packs, int64_t most) {
  return static_cast<unsigned>(std::min(ceil_div<int64_t>(packs, kWarp) * kWarp, most));
}

}  // namespace varlen
