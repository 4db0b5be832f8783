// What only nvcc can compile. The tests' simulator has a header of this name in its place.
#pragma once

#include <cuda_runtime.h>

namespace varlen {

// One store of 16 bytes: nvcc may split a plain one.
__device__ __forceinline__ void store_words(void* target, uint4 words) {
  asm("st.global.wb.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words.x), "r"(words.y),
      "r"(words.z), "r"(words.w)
      : "memory");
}

// The same, for bytes that the caches should drop first.
__device__ __forceinline__ void stream_words(void* target, uint4 words) {
  asm("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words.x), "r"(words.y),
      "r"(words.z), "r"(words.w)
      : "memory");
}

// The `shared_bytes` of the launch.
__device__ __forceinline__ uint4* shared_words() {
  extern __shared__ uint4 words[];
  return words;
}

template <class... Parameters, class... Arguments>
void start_kernel(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
                  cudaStream_t stream, const Arguments&... arguments) {
  kernel<<<blocks, threads, shared_bytes, stream>>>(arguments...);
}

}  // namespace varlen
