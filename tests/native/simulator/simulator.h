// Runs CUDA kernels on the CPU, where the sanitizers can watch them.
//
// The headers of this folder stand in for the toolkit's, so that a host compiler builds the *.cu
// files as they are. Each thread of a block is a fiber, and only __syncthreads() orders them. So:
//
//   ASan   finds accesses outside global and shared memory
//   UBSan  finds misaligned ones, which are faults on a GPU
//   TSan   finds races between the threads of a block
//
// The simulator itself refuses launches past a GPU's limits, and threads that part ways at a
// barrier or a shuffle. It does not see races between blocks, code under __CUDA_ARCH__, or nvcc's
// work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  constexpr dim3(unsigned count = 1) noexcept : x(count) {}
  unsigned x;
};

extern dim3 threadIdx, blockIdx, blockDim;

namespace varlen::simulator {

// Calls `kernel` in each thread of each block, or returns false if a GPU would refuse the launch.
bool run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, const std::function<void()>& kernel);

// The rest is for kernels. `line` tells one call in the source from another.
void* shared_memory();
void wait_for_block(int line);
uint64_t swap_in_warp(uint64_t value, int lane_mask, int line);

// The bytes arrive as late as they may, so that a missing wait gives a wrong result.
void start_copy(void* target, const void* source, size_t bytes);
void finish_copies();

}  // namespace varlen::simulator
