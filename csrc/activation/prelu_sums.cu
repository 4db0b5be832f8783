#include "activation/cuda_kernel.cuh"
#include "activation/forms.h"
#include "activation/prelu_sums.h"

namespace varlen::activation {
namespace {

constexpr int kAcross = 16;  // packs of a row
constexpr int kDown = 16;
constexpr int kRowsInFlight = 2;

template <class T>
__device__ __forceinline__ auto widened(const Pack<T>& pack, int i) {
  if constexpr (sizeof(T) == 2) {
    const float2 pair = widen_pair<T>(pack.words[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  } else {
    return pack.words[i];
  }
}

// A block takes a few columns of one part, and its threads take the rows in turn.
template <class T>
__global__ void __launch_bounds__(kAcross* kDown) sum_columns(const PreluSums job, uint32_t tiles) {
  using Sum = Compute<T>;
  constexpr int kCount = kPackCount<T>;
  __shared__ Sum shared[kDown][kAcross * kCount];
  const int64_t part = blockIdx.x / tiles;
  const int64_t left = int64_t{blockIdx.x % tiles} * kAcross * kCount;
  const int64_t column = left + threadIdx.x * kCount;
  const int64_t end = column < job.width ? min(job.count, (part + 1) * job.span) : 0;
  const int64_t step = kDown * job.width;

  Pack<T> factors;
  factors.load(static_cast<const T*>(job.factors) + (column < job.width ? column : 0));
  Sum sums[kCount] = {};
  for (int64_t start = part * job.span + threadIdx.y * job.width + column; start < end;
       start += kRowsInFlight * step) {
    Pack<T> x[kRowsInFlight];
    Pack<T> grad[kRowsInFlight];
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      const int64_t at = start + row * step < end ? start + row * step : start;
      x[row].load(static_cast<const T*>(job.x) + at);
      grad[row].load(static_cast<const T*>(job.grad) + at);
    }
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      if (start + row * step >= end) break;
      Sum out[kCount][2];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Sum in[] = {widened(x[row], i), widened(factors, i)};
        Prelu().backward(in, widened(grad[row], i), out[i]);
        sums[i] += out[i][1];
      }
      Pack<T> x_grad;
#pragma unroll
      for (int word = 0; word < Pack<T>::kWords; ++word) {
        if constexpr (sizeof(T) == 2) {
          x_grad.words[word] = narrow_pair<T>(out[2 * word][0], out[2 * word + 1][0]);
        } else {
          x_grad.words[word] = out[word][0];
        }
      }
      x_grad.store(static_cast<T*>(job.x_grad) + start + row * step);
    }
  }

#pragma unroll
  for (int i = 0; i < kCount; ++i) shared[threadIdx.y][threadIdx.x * kCount + i] = sums[i];
  __syncthreads();
  const int mine = threadIdx.y * kAcross + threadIdx.x;
  if (mine >= kAcross * kCount || left + mine >= job.width) return;
  Sum total = 0;
#pragma unroll
  for (const auto& row : shared) total += row[mine];
  static_cast<Sum*>(job.sums)[part * job.width + left + mine] = total;
}

}  // namespace

void prelu_sums_on_cuda(const PreluSums& job, const Device& device) {
  const CudaScope scope(device);
  with_float_type(job.dtype, [&]<class T>(std::type_identity<T>) {
    const auto tiles = static_cast<uint32_t>(ceil_div<int64_t>(job.width / kPackCount<T>, kAcross));
    scope.launch(sum_columns<T>, static_cast<uint32_t>(job.parts * tiles), {kAcross, kDown}, 0, job,
                 tiles);
  });
}

}  // namespace varlen::activation
