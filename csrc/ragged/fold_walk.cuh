// One thread's share of a fold: some rows of a *pack* of neighbouring columns.
#pragma once

#include <cuda_pipeline.h>

#include "base/cuda.cuh"
#include "base/lanes_memory.h"
#include "ragged/fold.h"
#include "ragged/fold_team.cuh"

namespace varlen::ragged {

inline constexpr int kPackBytes = 16;
inline constexpr int kWalkBatch = 4;  // the rows that a thread has in registers

template <class T, int kPack>
struct alignas(sizeof(T) * kPack) Pack {
  T values[kPack];

  template <bool kLastUse>
  __device__ static Pack read(const char* from) {
    if constexpr (kPack > 1) {
      const auto* words = reinterpret_cast<const uint4*>(from);
      return reinterpret<Pack>(kLastUse ? __ldcs(words) : __ldg(words));
    } else {
      return *reinterpret_cast<const Pack*>(from);
    }
  }

  __device__ Compute<T> operator[](int c) const {
    if constexpr (kPack == 8) {
      const float2 pair = widen_pair<T>(reinterpret<Pack<uint32_t, 4>>(*this).values[c / 2]);
      return c % 2 == 0 ? pair.x : pair.y;
    } else {
      return widen(values[c]);
    }
  }

  __device__ static void write(char* to, const Compute<T> (&x)[kPack]) {
    if constexpr (kPack == 8) {
      stream_words(to, uint4{narrow_pair<T>(x[0], x[1]), narrow_pair<T>(x[2], x[3]),
                             narrow_pair<T>(x[4], x[5]), narrow_pair<T>(x[6], x[7])});
    } else if constexpr (kPack == 4) {
      stream_words(to, reinterpret<uint4>(float4{x[0], x[1], x[2], x[3]}));
    } else {
      *reinterpret_cast<T*>(to) = narrow<T>(x[0]);
    }
  }
};

// A fold with a row for each token reads its input twice. The first `stashed` rows wait in shared
// memory meanwhile, and the rest are few enough to be found in the caches.
template <class A, class T, int kPack>
struct Walk {
  using P = Pack<T, kPack>;
  static constexpr bool kCoarse = sizeof(T) == 2;
  static constexpr bool kStashes = A::kMaps && kPack > 1;
  static constexpr int kInputs = A::kTakesTwo ? 2 : 1;

  const char* x;
  const char* y;
  char* out;
  int64_t x_step;
  int64_t y_step;
  int64_t out_step;
  int rows;
  int stashed;  // a multiple of kWalkBatch

  __device__ static P& stash(int row, int input) {
    return reinterpret_cast<P*>(
        shared_words())[(row * kInputs + input) * kFoldThreads + threadIdx.x];
  }

  template <bool kLastUse>
  __device__ void read(int row, P (&xs)[kWalkBatch], P (&ys)[kWalkBatch]) const {
    P neutral;
    for (T& value : neutral.values) value = narrow<T>(A::kNeutral);
    for (int k = 0; k < kWalkBatch; ++k) xs[k] = ys[k] = neutral;
    if (kStashes && row < stashed) {
      __pipeline_wait_prior(0);
#pragma unroll
      for (int k = 0; k < kWalkBatch; ++k) {
        if (row + k < rows) xs[k] = stash(row + k, 0), ys[k] = stash(row + k, kInputs - 1);
      }
      return;
    }
#pragma unroll
    for (int k = 0; k < kWalkBatch; ++k) {
      if (row + k < rows) {
        xs[k] = P::template read<kLastUse>(x + (row + k) * x_step);
        if (A::kTakesTwo) ys[k] = P::template read<kLastUse>(y + (row + k) * y_step);
      }
    }
  }

  // Last rows first, so that the stash fills while they are read.
  __device__ void add(A (&sums)[kPack], FoldKind kind) const {
    if constexpr (kStashes) {
      for (int row = 0; row < min(rows, stashed); ++row) {
        __pipeline_memcpy_async(&stash(row, 0), x + row * x_step, kPackBytes);
        if (A::kTakesTwo) __pipeline_memcpy_async(&stash(row, 1), y + row * y_step, kPackBytes);
      }
      __pipeline_commit();
    }
#pragma unroll 1
    for (int row = (rows - 1) & -kWalkBatch; row >= 0; row -= kWalkBatch) {
      P xs[kWalkBatch], ys[kWalkBatch];
      read<false>(row, xs, ys);
#pragma unroll
      for (int c = 0; c < kPack; ++c) {
        Compute<T> x_column[kWalkBatch], y_column[kWalkBatch];
        for (int k = 0; k < kWalkBatch; ++k) x_column[k] = xs[k][c], y_column[k] = ys[k][c];
        sums[c].template add<kCoarse>(x_column, y_column, kind);
      }
    }
  }

  __device__ void map(A (&sums)[kPack], FoldKind kind) const {
#pragma unroll 1
    for (int row = 0; row < rows; row += kWalkBatch) {
      P xs[kWalkBatch], ys[kWalkBatch];
      read<true>(row, xs, ys);
#pragma unroll
      for (int k = 0; k < kWalkBatch; ++k) {
        Compute<T> mapped[kPack];
#pragma unroll
        for (int c = 0; c < kPack; ++c) {
          mapped[c] = sums[c].template map<kCoarse>(xs[k][c], ys[k][c], kind);
        }
        if (row + k < rows) P::write(out + (row + k) * out_step, mapped);
      }
    }
  }
};

}  // namespace varlen::ragged
