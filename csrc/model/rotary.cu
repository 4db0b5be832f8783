#include "model/rotary.h"
#include "model/row_packs.cuh"

namespace varlen {
namespace {

constexpr int kThreads = 256;

// A thread turns N pairs of one head.
template <class T, class Angle, int N>
__global__ void __launch_bounds__(kThreads) rotary_kernel(Rotary job) {
  using P = Pack<float, N>;
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N;
  const int64_t head = index / job.half;
  const int64_t token = head / job.heads;
  if (token >= job.tokens) return;
  const int64_t column = index - head * job.half;
  const int64_t at = head * 2 * job.half + column;
  const P cos = P::at(static_cast<const Angle*>(job.cos) + token * 2 * job.half + column);
  const P sin = P::at(static_cast<const Angle*>(job.sin) + token * 2 * job.half + column);
  P first = P::at(static_cast<const T*>(job.x) + at);
  P second = P::at(static_cast<const T*>(job.x) + at + job.half);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float turn = sin[i] * job.direction;
    const float turned = first[i] * cos[i] - second[i] * turn;
    second[i] = second[i] * cos[i] + first[i] * turn;
    first[i] = turned;
  }
  first.put(static_cast<T*>(job.y) + at);
  second.put(static_cast<T*>(job.y) + at + job.half);
}

}  // namespace

void run_on_cuda(const Rotary& job, const Device& device) {
  const CudaScope scope(device);
  job.with_types([&]<class T, class Angle>(std::type_identity<T>, std::type_identity<Angle>) {
    with_pack_size(job.half, {job.x, job.cos, job.sin, job.y},
                   [&]<int N>(std::integral_constant<int, N>) {
                     const int64_t packs = job.tokens * job.heads * job.half / N;
                     scope.launch(rotary_kernel<T, Angle, N>, ceil_div<int64_t>(packs, kThreads),
                                  kThreads, 0, job);
                   });
  });
}

}  // namespace varlen
