// What every kernel launch needs.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "base/cuda_intrinsics.cuh"
#include "base/device.h"
#include "base/error.h"

namespace varlen {

inline void check_cuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) fail<std::runtime_error>(what, ": ", cudaGetErrorString(status));
}

// Makes a tensor's device the current one for a scope, and launches on torch's stream for it.
class CudaScope {
 public:
  explicit CudaScope(const Device& device) : device_(device) {
    check_cuda(cudaGetDevice(&previous_), "cudaGetDevice");
    if (previous_ != device.index) check_cuda(cudaSetDevice(device.index), "cudaSetDevice");
  }
  ~CudaScope() {
    if (previous_ != device_.index) cudaSetDevice(previous_);
  }
  CudaScope(const CudaScope&) = delete;
  CudaScope& operator=(const CudaScope&) = delete;

  cudaStream_t stream() const { return static_cast<cudaStream_t>(device_.stream); }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
              const Arguments&... arguments) const {
    start_kernel(kernel, blocks, threads, shared_bytes, stream(), arguments...);
    check_cuda(cudaGetLastError(), "launching a varlen kernel");
  }

 private:
  Device device_;
  int previous_ = 0;
};

}  // namespace varlen
