// In place of csrc/base/cuda_intrinsics.cuh. See simulator.h.
#pragma once

#include <cuda_runtime.h>

namespace varlen {

inline void store_words(void* target, uint4 words) { *static_cast<uint4*>(target) = words; }
inline void stream_words(void* target, uint4 words) { store_words(target, words); }

inline uint4* shared_words() { return static_cast<uint4*>(simulator::shared_memory()); }

template <class... Parameters, class... Arguments>
void start_kernel(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
                  cudaStream_t /*stream*/, const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 32764, "a GPU takes no more parameters");
  if (!simulator::run_grid(blocks, threads, shared_bytes, [&] { kernel(arguments...); })) {
    simulator::last_error = cudaErrorInvalidConfiguration;
  }
}

}  // namespace varlen
