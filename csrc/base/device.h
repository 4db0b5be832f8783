#pragma once

#include <stdexcept>

#include "base/error.h"
#include "base/portable.h"

namespace varlen {

struct Device {
  bool cuda = false;
  int index = 0;
  void* stream = nullptr;  // torch's current cudaStream_t on this device

  bool operator==(const Device&) const = default;
};

// Runs the one that fits the device. on_cuda takes the device as `auto`, so that a build without
// CUDA never instantiates it and does not link to what it calls.
template <class OnCpu, class OnCuda>
void with_device(const Device& device, OnCpu&& on_cpu, [[maybe_unused]] OnCuda&& on_cuda) {
  if (!device.cuda) {
    on_cpu();
  } else if constexpr (kWithCuda) {
    on_cuda(device);
  } else {
    fail<std::runtime_error>(
        "got a CUDA tensor, but this varlen was built without CUDA; put nvcc on PATH and install "
        "varlen again");
  }
}

// The toolkit's version and the architectures compiled for. Defined in CUDA builds only.
std::string describe_cuda_build();

}  // namespace varlen
