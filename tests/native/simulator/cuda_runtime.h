// As much of the CUDA language and runtime as the kernels use. See simulator.h.
#pragma once

#include <math.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "simulator.h"

#define CUDART_VERSION 13000
#define __CUDA_ARCH_LIST__ 0
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __forceinline__ inline
#define __shared__ static  // One block runs at a time.
#define __expf expf
#define rsqrtf(x) (1 / sqrtf(x))

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

using std::min;

template <class T>
T __ldg(const T* source) {
  return *source;
}

template <class T>
T __ldcs(const T* source) {
  return *source;
}

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choices) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xFF) << 8 * i;
  return chosen;
}

inline void __syncthreads(int line = __builtin_LINE()) { varlen::simulator::wait_for_block(line); }

// For a whole warp only.
template <class T>
T __shfl_xor_sync(uint32_t /*lanes*/, T value, int lane_mask, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = varlen::simulator::swap_in_warp(bits, lane_mask, line);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// One device, whose one stream does its work at once.
enum cudaError_t : uint8_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaStreamCaptureStatus : uint8_t { cudaStreamCaptureStatusNone };
using cudaStream_t = void*;

namespace varlen::simulator {
inline cudaError_t last_error = cudaSuccess;
}

inline cudaError_t cudaGetLastError() {
  return std::exchange(varlen::simulator::last_error, cudaSuccess);
}
inline const char* cudaGetErrorString(cudaError_t /*error*/) { return "invalid configuration"; }
inline cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
