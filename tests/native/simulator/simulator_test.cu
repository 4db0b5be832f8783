// Each fault that simulator.h promises to show, in a kernel that has it.
#include <cuda_pipeline.h>
#include <gtest/gtest.h>

#include <vector>

#include "base/cuda.cuh"

namespace varlen {
namespace {

constexpr int kThreads = 64;

enum class Fault : uint8_t {
  none,
  no_barrier,
  no_wait,
  two_barriers,
  part_of_a_warp,
  past_global,
  past_shared,
  past_dynamic_shared,
  misaligned,
};

// Reverses the first entries of `data`, then swaps neighbours.
template <class T>
__global__ void turn(T* data, Fault fault) {
  __shared__ T staged[kThreads];
  const unsigned me = threadIdx.x;
  const auto slip = [=](Fault which) { return fault == which ? 1 : 0; };
  __pipeline_memcpy_async(&staged[me], data + me, sizeof(T));
  __pipeline_commit();
  if (fault != Fault::no_wait) __pipeline_wait_prior(0);
  if (fault == Fault::two_barriers && me == 0) __syncthreads();
  if (fault != Fault::no_barrier) __syncthreads();
  const T value = staged[kThreads - 1 - me + slip(Fault::past_shared)];
  store_words(reinterpret_cast<T*>(shared_words() + me + slip(Fault::past_dynamic_shared)) +
                  slip(Fault::misaligned),
              uint4{});
  if (fault == Fault::part_of_a_warp && me == 3) return;
  data[me + slip(Fault::past_global)] = __shfl_xor_sync(~0U, value, 1);
}

template <class T = int>
bool turns_rightly(Fault fault, unsigned blocks = 1) {
  std::vector<T> data(kThreads);
  for (int i = 0; i < kThreads; ++i) data[i] = i;
  CudaScope(Device{}).launch(turn<T>, blocks, kThreads, kThreads * sizeof(uint4), data.data(),
                             fault);
  for (int i = 0; i < kThreads; ++i) {
    if (data[i] != kThreads - 1 - (i ^ 1)) return false;
  }
  return true;
}

TEST(Simulator, RunsASoundKernel) { EXPECT_TRUE(turns_rightly(Fault::none)); }

TEST(Simulator, RefusesAnEmptyGrid) {
  EXPECT_THROW(turns_rightly(Fault::none, 0), std::runtime_error);
}

TEST(SimulatorDeathTest, StopsThreadsThatPartWays) {
  EXPECT_DEATH(turns_rightly(Fault::two_barriers), "two barriers");
  EXPECT_DEATH(turns_rightly(Fault::part_of_a_warp), "part of a warp");
}

#ifdef __SANITIZE_THREAD__
TEST(SimulatorDeathTest, ShowsRaces) {
  EXPECT_DEATH(std::exit(turns_rightly(Fault::no_barrier) ? 0 : 1), "data race");
  EXPECT_DEATH(std::exit(turns_rightly(Fault::no_wait) ? 0 : 1), "data race");
}
#else
TEST(SimulatorDeathTest, ShowsBadAddresses) {
  EXPECT_DEATH(turns_rightly(Fault::past_global), "heap-buffer-overflow");
  EXPECT_DEATH(turns_rightly(Fault::past_shared), "out of bounds|global-buffer-overflow");
  EXPECT_DEATH(turns_rightly(Fault::past_dynamic_shared), "heap-buffer-overflow");
  EXPECT_DEATH(turns_rightly(Fault::misaligned), "misaligned");
}

// With a type of its own, so that no other test has left the right values in shared memory.
TEST(Simulator, ShowsACopyThatIsNotWaitedFor) {
  EXPECT_FALSE(turns_rightly<float>(Fault::no_wait));
}
#endif

}  // namespace
}  // namespace varlen
