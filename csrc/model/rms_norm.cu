#include "model/rms_norm.h"
#include "model/row_packs.cuh"

namespace varlen {
namespace {

constexpr int kThreads = 256;

// A warp a row.
template <class X, class W, class Y, int N>
__global__ void __launch_bounds__(kThreads) rms_norm_kernel(RmsNorm job) {
  using P = Pack<float, N>;
  const int64_t row = int64_t{blockIdx.x} * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (row >= job.rows) return;
  const X* __restrict__ x = static_cast<const X*>(job.x) + row * job.width;
  Y* __restrict__ y = static_cast<Y*>(job.y) + row * job.width;
  const int64_t first = threadIdx.x % kWarp * N;
  float squares = 0;
#pragma unroll 4
  for (int64_t at = first; at < job.width; at += kWarp * N) {
    const P values = P::at(x + at);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += values[i] * values[i];
  }
  const float scale = rsqrtf(fold_warp(squares) / job.width + job.epsilon);
  if (first == 0) job.scales[row] = scale;
#pragma unroll 2
  for (int64_t at = first; at < job.width; at += kWarp * N) {
    P values = P::at(x + at);
    const P weight = P::at(static_cast<const W*>(job.weight) + at);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = values[i] * scale * (weight[i] + job.offset);
    values.put(y + at);
  }
}

// A block a band. A thread keeps to its columns, and so sums the weight's gradient in registers.
template <class X, class W, class Y, int N>
__global__ void __launch_bounds__(kThreads) rms_norm_backward_kernel(RmsNorm job) {
  using P = Pack<float, N>;
  __shared__ float slots[kNormBand][kWarp];
  const int64_t top = int64_t{blockIdx.x} * kNormBand;
  const int rows = static_cast<int>(min(job.rows - top, int64_t{kNormBand}));
  const X* __restrict__ x = static_cast<const X*>(job.x) + top * job.width;
  const Y* __restrict__ grad = static_cast<const Y*>(job.y) + top * job.width;
  X* __restrict__ x_grad = static_cast<X*>(job.x_grad) + top * job.width;
  const auto* weights = static_cast<const W*>(job.weight);

  // A short band repeats its last row, so that all loads can be issued without a branch.
  float along[kNormBand] = {};
  for (int64_t at = threadIdx.x * N; at < job.width; at += blockDim.x * N) {
    const P weight = P::at(weights + at);
#pragma unroll
    for (int row = 0; row < kNormBand; ++row) {
      const int64_t place = min(row, rows - 1) * job.width + at;
      const P values = P::at(x + place);
      const P grads = P::at(grad + place);
#pragma unroll
      for (int i = 0; i < N; ++i) along[row] += grads[i] * (weight[i] + job.offset) * values[i];
    }
  }
  float scales[kNormBand];
#pragma unroll
  for (int row = 0; row < kNormBand; ++row) {
    scales[row] = job.scales[top + min(row, rows - 1)];
    along[row] = fold_block(along[row], slots[row]) * scales[row] / job.width;
  }

  for (int64_t at = threadIdx.x * N; at < job.width; at += blockDim.x * N) {
    const P weight = P::at(weights + at);
    P weight_grad = {};
#pragma unroll
    for (int row = 0; row < kNormBand; ++row) {
      const int64_t place = min(row, rows - 1) * job.width + at;
      P values = P::at(x + place);
      const P grads = P::at(grad + place);
      if (row >= rows) continue;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float unit = values[i] * scales[row];
        weight_grad[i] += grads[i] * unit;
        values[i] = (grads[i] * (weight[i] + job.offset) - unit * along[row]) * scales[row];
      }
      values.put(x_grad + place);
    }
    weight_grad.put(job.band_grads + blockIdx.x * job.width + at);
  }
}

}  // namespace

void run_on_cuda(const RmsNorm& job, const Device& device) {
  const CudaScope scope(device);
  job.with_types([&]<class X, class W, class Y>(std::type_identity<X>, std::type_identity<W>,
                                                std::type_identity<Y>) {
    with_pack_size(job.width, {job.x, job.weight, job.y, job.x_grad, job.band_grads},
                   [&]<int N>(std::integral_constant<int, N>) {
                     if (job.x_grad == nullptr) {
                       scope.launch(rms_norm_kernel<X, W, Y, N>,
                                    ceil_div<int64_t>(job.rows, kThreads / kWarp), kThreads, 0,
                                    job);
                     } else {
                       scope.launch(rms_norm_backward_kernel<X, W, Y, N>,
                                    ceil_div<int64_t>(job.rows, kNormBand),
                                    threads_for(job.width / N, kThreads), 0, job);
                     }
                   });
  });
}

}  // namespace varlen
