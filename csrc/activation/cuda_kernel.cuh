// The two kernels behind every CUDA activation: a lean one for the usual layouts, and one for all.
//
// Rows are cut into packs of 16 bytes. A thread loads all its packs before it computes any, to keep
// enough bytes in flight.
#pragma once

#include "activation/drivers.h"
#include "base/cuda.cuh"
#include "base/lanes_memory.h"

namespace varlen::activation {

inline constexpr int kPackBytes = 16;
inline constexpr int kMaxGridDimensions = 5;

// Division by a fixed number, for dividends below 2³¹, as a multiplication (Granlund and
// Montgomery, 1994).
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(uint32_t value) {
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < value) ++shift;
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {value, static_cast<uint32_t>((excess << 32) / value + 1), shift};
  }

  __device__ uint32_t divide(uint32_t n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

// One or two dimensions of fewer than 2³¹ packs, each of them whole, aligned and dense.
struct Rows {
  uint32_t packs;
  Divisor row;                  // the packs in one
  uint32_t gaps[kMaxOperands];  // packs from the end of a row to the next, modulo 2³²
  uint4* data[kMaxOperands];
};

// Any layout of fewer than 2³¹ packs. Dimension 0 counts a row's packs.
struct Grid {
  uint32_t packs;
  uint32_t whole_packs;  // in a row
  int rest;              // the elements in a row's last pack, if that is not whole
  int ndim;
  uint32_t vectors;                   // bit i: operand i has aligned, dense rows
  Divisor spans[kMaxGridDimensions];  // the packs in one step along each dimension
  char* data[kMaxOperands];
  int64_t steps[kMaxOperands];  // bytes from one element of a row to the next
  int64_t strides[kMaxGridDimensions][kMaxOperands];
};

template <class T>
inline constexpr int kPackCount = kPackBytes / sizeof(T);

// Kept in whole registers: two 16-bit elements share a word.
template <class T>
struct alignas(kPackBytes) Pack {
  using Word = std::conditional_t<sizeof(T) == 2, uint32_t, T>;
  using Element = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  static constexpr int kWords = kPackBytes / sizeof(Word);
  Word words[kWords];

  __device__ __forceinline__ void load(const void* source) {
    *this = reinterpret<Pack>(*static_cast<const uint4*>(source));
  }

  __device__ __forceinline__ void store(void* target) const {
    store_words(target, reinterpret<uint4>(*this));
  }

  // The first `count` elements, at least one.
  __device__ __forceinline__ void gather(const char* source, int64_t step, int count) {
    Word elements[kPackCount<T>];
    const Word first = *reinterpret_cast<const Element*>(source);
#pragma unroll
    for (Word& element : elements) element = first;
    if (step != 0) {
#pragma unroll
      for (int i = 1; i < kPackCount<T>; ++i) {
        source += step;
        if (i < count) elements[i] = *reinterpret_cast<const Element*>(source);
      }
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2) {
        words[i] = __byte_perm(elements[2 * i], elements[2 * i + 1], 0x5410);
      } else {
        words[i] = elements[i];
      }
    }
  }

  __device__ __forceinline__ void scatter(char* target, int64_t step, int count) const {
#pragma unroll
    for (int i = 0; i < kPackCount<T>; ++i, target += step) {
      if (i >= count) continue;
      if constexpr (sizeof(T) == 2) {
        *reinterpret_cast<Element*>(target) = words[i / 2] >> (i % 2 * 16);
      } else {
        *reinterpret_cast<Element*>(target) = words[i];
      }
    }
  }
};

template <class T, class Pass>
__device__ __forceinline__ void compute(const Pass& pass, const Pack<T>* in, Pack<T>* out) {
#pragma unroll
  for (int word = 0; word < Pack<T>::kWords; ++word) {
    Compute<T> x[2][Pass::kIn];
    Compute<T> y[2][Pass::kOut];
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < Pass::kIn; ++i) {
        const float2 pair = widen_pair<T>(in[i].words[word]);
        x[0][i] = pair.x;
        x[1][i] = pair.y;
      }
      pass(x[0], y[0]);
      pass(x[1], y[1]);
#pragma unroll
      for (int i = 0; i < Pass::kOut; ++i) out[i].words[word] = narrow_pair<T>(y[0][i], y[1][i]);
    } else {
#pragma unroll
      for (int i = 0; i < Pass::kIn; ++i) x[0][i] = in[i].words[word];
      pass(x[0], y[0]);
#pragma unroll
      for (int i = 0; i < Pass::kOut; ++i) out[i].words[word] = y[0][i];
    }
  }
}

// At copy speed there is time for some 30 instructions a 16-bit element. Finding a pack takes 1.5
// of them here, and 7 in `elementwise`.
template <class T, class Pass, int kPacks>
__global__ void __launch_bounds__(kMaxBlock)
    elementwise_rows(const __grid_constant__ Rows rows, const Pass pass) {
  const uint32_t first = blockIdx.x * blockDim.x * kPacks + threadIdx.x;
  const auto at = [&](int operand, uint32_t index) {
    return rows.data[operand] + (index + rows.row.divide(index) * rows.gaps[operand]);
  };
  Pack<T> in[kPacks][Pass::kIn];
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    const uint32_t index = first + pack * blockDim.x;
    if (index >= rows.packs) continue;
#pragma unroll
    for (int i = 0; i < Pass::kIn; ++i) in[pack][i].load(at(Pass::kOut + i, index));
  }
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    const uint32_t index = first + pack * blockDim.x;
    if (index >= rows.packs) return;
    Pack<T> out[Pass::kOut];
    compute(pass, in[pack], out);
#pragma unroll
    for (int i = 0; i < Pass::kOut; ++i) {
      if (i == 0 || rows.data[i] != nullptr) out[i].store(at(i, index));
    }
  }
}

// Where one pack of each operand lies.
template <class T, int kOperands>
struct Place {
  char* at[kOperands];
  int count;         // of its elements
  uint32_t vectors;  // bit i: operand i's pack can move as one

  __device__ __forceinline__ void find(const Grid& grid, uint32_t index) {
#pragma unroll
    for (int i = 0; i < kOperands; ++i) at[i] = grid.data[i];
#pragma unroll 1
    for (int dim = grid.ndim - 1; dim > 0; --dim) {
      const uint32_t steps = grid.spans[dim].divide(index);
      index -= steps * grid.spans[dim].value;
#pragma unroll
      for (int i = 0; i < kOperands; ++i) at[i] += steps * grid.strides[dim][i];
    }
#pragma unroll
    for (int i = 0; i < kOperands; ++i) at[i] += index * grid.strides[0][i];
    const bool whole = index < grid.whole_packs;
    count = whole ? kPackCount<T> : grid.rest;
    vectors = whole ? grid.vectors : 0;
  }
};

// An operand whose pack is not whole, aligned and dense goes element by element, without slowing
// the others.
template <class T, class Pass>
__global__ void __launch_bounds__(kMaxBlock)
    elementwise(const __grid_constant__ Grid grid, const Pass pass) {
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= grid.packs) return;
  Place<T, Pass::kOut + Pass::kIn> place;
  place.find(grid, index);
  Pack<T> in[Pass::kIn];
#pragma unroll
  for (int i = Pass::kOut; i < Pass::kOut + Pass::kIn; ++i) {
    if (place.vectors >> i & 1) {
      in[i - Pass::kOut].load(place.at[i]);
    } else {
      in[i - Pass::kOut].gather(place.at[i], grid.steps[i], place.count);
    }
  }
  Pack<T> out[Pass::kOut];
  compute(pass, in, out);
#pragma unroll
  for (int i = 0; i < Pass::kOut; ++i) {
    if (place.vectors >> i & 1) {
      out[i].store(place.at[i]);
    } else if (i == 0 || grid.data[i] != nullptr) {
      out[i].scatter(place.at[i], grid.steps[i], place.count);
    }
  }
}

}  // namespace varlen::activation
