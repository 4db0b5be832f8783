#include <algorithm>

#include "base/cuda.cuh"
#include "ragged/upload.h"

namespace varlen::ragged {
namespace {

constexpr int kThreads = 128;

// A launch costs more the larger its parameters are. CUDA 12.1 raised their limit from 4 KB.
constexpr int kSmall = 496;
constexpr int kMedium = CUDART_VERSION >= 12010 ? 1536 : kSmall;
constexpr int kLarge = CUDART_VERSION >= 12010 ? 4088 : kSmall;

template <int kCapacity>
struct Parcel {
  int64_t values[kCapacity];
};

template <int kCapacity>
__global__ void unpack(const __grid_constant__ Parcel<kCapacity> parcel, int64_t* target,
                       int count) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) target[index] = parcel.values[index];
}

template <int kCapacity>
void send(Integers values, int64_t* target, const CudaScope& scope) {
  Parcel<kCapacity> parcel;
  for (int64_t sent = 0; sent < std::ssize(values); sent += kCapacity) {
    const int count = static_cast<int>(std::min<int64_t>(kCapacity, std::ssize(values) - sent));
    std::copy_n(values.data() + sent, count, parcel.values);
    scope.launch(unpack<kCapacity>, ceil_div(count, kThreads), kThreads, 0, parcel, target + sent,
                 count);
  }
}

}  // namespace

bool upload_by_launch(Integers values, int64_t* target, const Device& device) {
  const CudaScope scope(device);
  if (values.size() > kLarge) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(scope.stream(), &capture), "cudaStreamIsCapturing");
    if (capture == cudaStreamCaptureStatusNone) return false;
  }
  if (values.size() <= kSmall) {
    send<kSmall>(values, target, scope);
  } else if (values.size() <= kMedium) {
    send<kMedium>(values, target, scope);
  } else {
    send<kLarge>(values, target, scope);
  }
  return true;
}

}  // namespace varlen::ragged
