#include <array>

#include "activation/forms.h"
#include "activation/prelu_sums.h"
#include "base/cuda.cuh"

namespace varlen::activation {
namespace {

constexpr int kBlock = 128;
constexpr int kRowsInFlight = 2;

template <class T>
inline constexpr int kCount = sizeof(uint4) / sizeof(T);

template <class T>
using Values = std::array<T, kCount<T>>;

template <class T>
__device__ __forceinline__ uint4 read(const void* data, int64_t at) {
  return *reinterpret_cast<const uint4*>(static_cast<const T*>(data) + at);
}

template <class T>
__device__ __forceinline__ void write(void* data, int64_t at, Values<T> values) {
  store_words(static_cast<T*>(data) + at, reinterpret<uint4>(values));
}

// A thread takes 16 bytes of each row of one part.
template <class T>
__global__ void __launch_bounds__(kBlock) sum_columns(const PreluSums job) {
  using Sum = Compute<T>;
  const int64_t first = (int64_t{blockIdx.x} * kBlock + threadIdx.x) * kCount<T>;
  const int64_t part = first / job.width;
  if (part >= job.parts) return;
  const int64_t column = first - part * job.width;
  const auto factors = reinterpret<Values<T>>(read<T>(job.factors, column));
  const int64_t end = std::min(job.count, (part + 1) * job.span);
  Values<Sum> sums[sizeof(Sum) / sizeof(T)] = {};
  for (int64_t start = part * job.span + column; start < end; start += kRowsInFlight * job.width) {
    uint4 x_bits[kRowsInFlight];
    uint4 grad_bits[kRowsInFlight];
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      const int64_t at = start + row * job.width;
      if (at >= end) continue;
      x_bits[row] = read<T>(job.x, at);
      grad_bits[row] = read<T>(job.grad, at);
    }
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      const int64_t at = start + row * job.width;
      if (at >= end) break;
      const auto x = reinterpret<Values<T>>(x_bits[row]);
      auto grad = reinterpret<Values<T>>(grad_bits[row]);
#pragma unroll
      for (int i = 0; i < kCount<T>; ++i) {
        const Sum in[] = {widen(x[i]), widen(factors[i])};
        Sum out[2];
        Prelu().backward(in, widen(grad[i]), out);
        grad[i] = narrow<T>(out[0]);
        sums[i / kCount<Sum>][i % kCount<Sum>] += out[1];
      }
      write<T>(job.x_grad, at, grad);
    }
  }
#pragma unroll
  for (int i = 0; i < kCount<T>; i += kCount<Sum>)
    write<Sum>(job.sums, first + i, sums[i / kCount<Sum>]);
}

}  // namespace

void prelu_sums_on_cuda(const PreluSums& job, const Device& device) {
  const CudaScope scope(device);
  with_float_type(job.dtype, [&]<class T>(std::type_identity<T>) {
    const int64_t blocks = ceil_div<int64_t>(job.parts * job.width / kCount<T>, kBlock);
    scope.launch(sum_columns<T>, static_cast<uint32_t>(blocks), kBlock, 0, job);
  });
}

}  // namespace varlen::activation
