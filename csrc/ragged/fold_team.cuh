// The threads of a block that fold one chunk together: `width` of them across the columns, and
// `depth` *lanes* down the rows. All teams of a block have one shape, and keep in step.
#pragma once

namespace varlen::ragged {

inline constexpr int kFoldThreads = 256;

struct Team {
  int width_log2;
  int depth_log2;

  __device__ int width() const { return 1 << width_log2; }
  __device__ int depth() const { return 1 << depth_log2; }
  __device__ int across() const { return threadIdx.x & (width() - 1); }
  __device__ int lane() const { return (threadIdx.x >> width_log2) & (depth() - 1); }
  __device__ int thread_of(int other_lane) const {
    return threadIdx.x + (other_lane - lane()) * width();
  }

  // Each lane ends with the team's total. The merges of a level are spread over the whole team,
  // since no loads are in flight while they last.
  template <class A, int kPack>
  __device__ void reduce(A (&sums)[kPack], A (&shared)[kPack][kFoldThreads]) const {
    if (depth_log2 == 0) return;
    for (int c = 0; c < kPack; ++c) shared[c][threadIdx.x] = sums[c];
    __syncthreads();
    const int size = width() << depth_log2;
    const int rank = threadIdx.x & (size - 1);
    for (int level = width_log2 + depth_log2 - 1; level >= width_log2; --level) {
      const int half = 1 << level;
#pragma unroll 1
      for (int n = rank; n < half * kPack; n += size) {
        A* pair = &shared[n >> level][threadIdx.x - rank + (n & (half - 1))];
        pair->merge(pair[half]);
      }
      __syncthreads();
    }
    for (int c = 0; c < kPack; ++c) sums[c] = shared[c][thread_of(0)];
  }

  // Each lane ends with the total of the lanes before it, and `shared` with that and its own.
  template <class A, int kPack>
  __device__ void scan(A (&sums)[kPack], A (&shared)[kPack][kFoldThreads]) const {
    for (int reach = 1;; reach *= 2) {
      for (int c = 0; c < kPack; ++c) shared[c][threadIdx.x] = sums[c];
      __syncthreads();
      if (reach >= depth()) break;
      if (lane() >= reach) {
        for (int c = 0; c < kPack; ++c) sums[c].merge(shared[c][threadIdx.x - reach * width()]);
      }
      __syncthreads();
    }
    for (int c = 0; c < kPack; ++c) {
      sums[c].reset();
      if (lane() > 0) sums[c] = shared[c][threadIdx.x - width()];
    }
  }
};

}  // namespace varlen::ragged
