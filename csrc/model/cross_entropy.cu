#include <cfloat>

#include "model/cross_entropy.h"
#include "model/row_packs.cuh"

namespace varlen {
namespace {

// So many that few rows are in flight, and the second pass finds its row in the L2 cache.
constexpr int kThreads = 1024;

__device__ __forceinline__ float quick_exp(float x) { return __expf(x); }
__device__ __forceinline__ double quick_exp(double x) { return ::exp(x); }

// The sum of exp(x - peak) over the values seen, where peak is the largest of them.
template <class S>
struct RunningSum {
  S peak = -FLT_MAX;
  S sum = 0;

  template <int N>
  __device__ __forceinline__ void add(const Pack<S, N>& x) {
    S higher = peak;
#pragma unroll
    for (int i = 0; i < N; ++i) higher = ::fmax(higher, x[i]);
    sum *= quick_exp(peak - higher);
    peak = higher;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += quick_exp(x[i] - peak);
  }
};

template <int N, class T, class S>
__device__ __forceinline__ void to_softmax(T* place, S peak, S share) {
  auto x = Pack<S, N>::at(place);
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = quick_exp(x[i] - peak) * share;
  x.put(place);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) cross_entropy_kernel(CrossEntropy job) {
  using S = Compute<T>;
  __shared__ S slots[2][kWarp];
  T* row = static_cast<T*>(job.logits) + blockIdx.x * job.row_stride;
  const int64_t target = job.targets[blockIdx.x];
  const bool valid = target >= 0 && target < job.columns;
  const S chosen = valid && threadIdx.x == 0 ? widen(row[target]) : S{NAN};
  const int64_t whole = job.columns / N * N;
  const int64_t last = whole + threadIdx.x;

  RunningSum<S> mine;
#pragma unroll 2
  for (int64_t at = threadIdx.x * N; at < whole; at += blockDim.x * N) {
    mine.add(Pack<S, N>::at(row + at));
  }
  if (last < job.columns) mine.add(Pack<S, 1>::at(row + last));
  const S peak =
      fold_block(mine.peak, slots[0], S{-FLT_MAX}, [](S a, S b) { return ::fmax(a, b); });
  const S total = fold_block(mine.sum * quick_exp(mine.peak - peak), slots[1]);

  const S share = 1 / total;
#pragma unroll 2
  for (int64_t at = threadIdx.x * N; at < whole; at += blockDim.x * N) {
    to_softmax<N>(row + at, peak, share);
  }
  if (last < job.columns) to_softmax<1>(row + last, peak, share);
  __syncthreads();
  if (threadIdx.x == 0) {
    if (valid) row[target] = narrow<T>(quick_exp(chosen - peak) * share - 1);
    static_cast<S*>(job.losses)[blockIdx.x] = ::log(total) - (chosen - peak);
  }
}

}  // namespace

void run_on_cuda(const CrossEntropy& job, const Device& device) {
  const CudaScope scope(device);
  with_float_type(job.dtype, [&]<class T>(std::type_identity<T>) {
    with_pack_size(job.row_stride, {job.logits}, [&]<int N>(std::integral_constant<int, N>) {
      scope.launch(cross_entropy_kernel<T, N>, job.rows,
                   threads_for(ceil_div<int64_t>(job.columns, N), kThreads), 0, job);
    });
  });
}

}  // namespace varlen
