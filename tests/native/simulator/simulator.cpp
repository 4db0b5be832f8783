// Built without instrumentation: the fibers share this file's variables, and take turns at them.
#include "simulator.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim;

namespace varlen::simulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kMostSharedBytes = 48 << 10;

enum class State : uint8_t { ready, at_shuffle, at_barrier, done };

struct Copy {
  void* target;
  const void* source;
  size_t bytes;
};

struct Thread {
  std::unique_ptr<Fiber> fiber;
  State state = State::done;
  int line = 0;
  uint64_t offered = 0;
  std::vector<Copy> copies;
};

std::array<Thread, kMostThreads> threads;
std::array<uint64_t, kWarp> shuffled;
const std::function<void()>* running_kernel;
void* block_memory;
Order arrival;    // from the threads to the scheduler
Order departure;  // and back

void insist(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "block %u: %s\n", blockIdx.x, otherwise);
  std::abort();
}

Thread& current() { return threads[threadIdx.x]; }

void stop(State state, int line) {
  Thread& thread = current();
  thread.state = state;
  thread.line = line;
  if (state != State::at_shuffle) arrival.release();
  thread.fiber->pause();
  if (state != State::at_shuffle) departure.acquire();
}

void serve() {
  current().fiber->entered();
  departure.acquire();
  for (;;) {
    (*running_kernel)();
    finish_copies();
    stop(State::done, 0);
  }
}

// Until each lane is at a barrier or done.
void run_warp(std::span<Thread> lanes) {
  for (;;) {
    for (Thread& lane : lanes) {
      threadIdx = static_cast<unsigned>(&lane - threads.data());
      if (lane.state == State::ready) lane.fiber->resume();
    }
    const auto shuffles = [](const Thread& lane) { return lane.state == State::at_shuffle; };
    if (std::ranges::none_of(lanes, shuffles)) return;
    for (size_t i = 0; i < kWarp; ++i) {
      insist(i < lanes.size() && shuffles(lanes[i]) && lanes[i].line == lanes[0].line,
             "only a part of a warp came to a shuffle");
      shuffled[i] = lanes[i].offered;
      lanes[i].state = State::ready;
    }
  }
}

void run_block(std::span<Thread> block) {
  for (Thread& thread : block) {
    if (!thread.fiber) thread.fiber = std::make_unique<Fiber>(serve);
    thread.state = State::ready;
  }
  for (const Thread* waiter = block.data(); waiter != nullptr;) {
    departure.release();
    for (size_t first = 0; first < block.size(); first += kWarp) {
      run_warp(block.subspan(first, std::min<size_t>(kWarp, block.size() - first)));
    }
    arrival.acquire();
    waiter = nullptr;
    for (Thread& thread : block) {
      if (thread.state == State::done) continue;
      insist(waiter == nullptr || waiter->line == thread.line, "threads wait at two barriers");
      thread.state = State::ready;
      waiter = &thread;
    }
  }
}

}  // namespace

bool run_grid(dim3 blocks, dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  if (blocks.x == 0 || blocks.x > INT32_MAX || block.x == 0 || block.x > kMostThreads ||
      shared_bytes > kMostSharedBytes) {
    return false;
  }
  running_kernel = &kernel;
  blockDim = block;
  // Last block first, since a kernel may not count on their order.
  for (unsigned number = blocks.x; number-- > 0;) {
    std::vector<uint8_t> memory(shared_bytes, 0xFF);
    block_memory = memory.data();
    blockIdx = number;
    run_block(std::span(threads).first(block.x));
  }
  return true;
}

void* shared_memory() { return block_memory; }

void wait_for_block(int line) { stop(State::at_barrier, line); }

uint64_t swap_in_warp(uint64_t value, int lane_mask, int line) {
  current().offered = value;
  stop(State::at_shuffle, line);
  return shuffled[(threadIdx.x ^ lane_mask) % kWarp];
}

void start_copy(void* target, const void* source, size_t bytes) {
  const auto addresses = reinterpret_cast<uintptr_t>(target) | reinterpret_cast<uintptr_t>(source);
  insist(addresses % bytes == 0, "an asynchronous copy is misaligned");
  current().copies.push_back({target, source, bytes});
}

// The sanitizers do see a memcpy.
void finish_copies() {
  for (const Copy& copy : current().copies) std::memcpy(copy.target, copy.source, copy.bytes);
  current().copies.clear();
}

}  // namespace varlen::simulator
