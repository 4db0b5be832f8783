// A team of threads folds one chunk for a tile of columns. Where no sequence is longer than a
// chunk, that is all there is, and memory is read once. Otherwise a second launch merges the chunks
// of the long sequences, and a third writes their results.
#include <algorithm>
#include <bit>

#include "base/cuda.cuh"
#include "ragged/accumulators.h"
#include "ragged/fold_team.cuh"
#include "ragged/fold_walk.cuh"
#include "ragged/search.h"

namespace varlen::ragged {
namespace {

constexpr int kThreads = kFoldThreads;

// The least that a team reads of one row. A fold that reads twice gets narrower, deeper teams, so
// that more of its rows fit the stash.
constexpr int kReducingLineBytes = 128;
constexpr int kMappingLineBytes = 64;
constexpr int kRowsEach = 8;  // of a thread, in a sequence of the mean length
constexpr int kChunkRowsEach = 64;
constexpr int kStashedPacks = 8;  // of a thread: with the sums, the 48 KiB that any block may have

struct Geometry {
  int pack;  // columns a thread
  Team team;
  int chunk_rows;
  int64_t tiles;
  int64_t windows;  // stretches of chunk_rows rows
};

int log2_ceil(int64_t value) {
  return std::bit_width(static_cast<uint64_t>(std::max<int64_t>(value, 1) - 1));
}

// Depends on the shapes and the alignment alone, since the order of the sums follows from it.
Geometry geometry_of(const Fold& fold) {
  const auto bits = reinterpret_cast<int64_t>(fold.x) | reinterpret_cast<int64_t>(fold.y) |
                    fold.x_stride | fold.y_stride | fold.columns * fold.itemsize;
  Geometry shape;
  shape.pack = fold.itemsize <= 4 && bits % kPackBytes == 0 ? kPackBytes / fold.itemsize : 1;
  const int64_t packs = fold.columns / shape.pack;
  const int block = log2_ceil(kThreads);
  const int row = log2_ceil(packs);
  const int line_bytes = is_reduction(fold.kind) ? kReducingLineBytes : kMappingLineBytes;
  const int line = std::min(log2_ceil(line_bytes / (shape.pack * fold.itemsize)), 5);
  const int wanted = log2_ceil(fold.rows / fold.sequences / kRowsEach);
  shape.team.depth_log2 = std::min(wanted, block - std::min(row, line));
  shape.team.width_log2 = std::min(row, block - shape.team.depth_log2);
  shape.chunk_rows = std::max(128, kChunkRowsEach << shape.team.depth_log2);
  shape.tiles = ceil_div<int64_t>(packs, 1 << shape.team.width_log2);
  shape.windows = ceil_div<int64_t>(fold.rows, shape.chunk_rows);
  return shape;
}

struct Task {
  int64_t sequence = -1;  // -1 if there is nothing to do
  int64_t start = 0;
  int64_t length = 0;
  int64_t chunk = 0;
};

__device__ Task sequence_task(const Fold& fold, int64_t i) {
  const int64_t start = std::clamp<int64_t>(fold.offsets[i], 0, fold.rows);
  return {i, start, std::clamp(fold.offsets[i + 1], start, fold.rows) - start};
}

// The inverse of slot_of.
__device__ Task slot_task(const Fold& fold, int64_t slot, int64_t chunk_rows) {
  const bool first = (slot & 1) != 0;
  const int64_t window = slot >> 1;
  const int64_t row = min((window + first) * chunk_rows - first, fold.rows - 1);
  Task task = sequence_task(fold, last_at_most(fold.offsets, row, 0, fold.sequences - 1));
  task.chunk = window - task.start / chunk_rows;
  const bool found = first ? task.chunk == 0 && task.length > chunk_rows
                           : task.chunk > 0 && task.chunk * chunk_rows < task.length;
  return found ? task : Task{};
}

// The first launch has a task for each sequence's first chunk, then, if there are `slots`, one for
// each window's later chunk. The last launch, `merged`, has one for each slot.
template <class A, class T, int kPack>
__global__ void __launch_bounds__(kThreads)
    fold_chunks(const Fold fold, const Geometry shape, A* slots, int64_t tasks, bool merged,
                int stashed) {
  __shared__ A shared[kPack][kThreads];
  const Team team = shape.team;
  const int64_t number =
      (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> (team.width_log2 + team.depth_log2);
  const int64_t index = number / shape.tiles;
  const int64_t column = ((number - index * shape.tiles) * team.width() + team.across()) * kPack;
  Task task;
  if (index < tasks && column < fold.columns) {
    const int64_t slot = merged ? index : 2 * (index - fold.sequences);
    task = slot < 0 ? sequence_task(fold, index) : slot_task(fold, slot, shape.chunk_rows);
  }
  const bool active = task.sequence >= 0;
  const bool is_long = slots != nullptr && task.length > shape.chunk_rows;
  const bool reduces = A::kReduces && (!A::kMaps || is_reduction(fold.kind));
  const auto slot = [&](int64_t chunk) {
    return slots + slot_of(task.start, chunk, shape.chunk_rows) * fold.columns + column;
  };

  // Lanes take rows in turn, except that each needs a stretch of its own for a running sum.
  const int rows = min(task.length - task.chunk * shape.chunk_rows, int64_t{shape.chunk_rows});
  const int share = (rows + team.depth() - 1) >> team.depth_log2;
  const int64_t token = task.chunk * shape.chunk_rows + team.lane() * (A::kRunning ? share : 1);
  const bool backwards = A::kRunning && fold.kind == FoldKind::reverse_cumsum;
  const int64_t row = task.start + (backwards ? task.length - 1 - token : token);
  const int step = !A::kRunning ? team.depth() : backwards ? -1 : 1;
  const int64_t row_bytes = fold.columns * sizeof(T);
  const int64_t at = column * sizeof(T);
  const Walk<A, T, kPack> walk{fold.x + row * fold.x_stride + at,
                               fold.y + row * fold.y_stride + at,
                               fold.out + row * row_bytes + at,
                               step * fold.x_stride,
                               step * fold.y_stride,
                               step * row_bytes,
                               A::kRunning
                                   ? std::clamp(rows - team.lane() * share, 0, share)
                                   : (rows + team.depth() - 1 - team.lane()) >> team.depth_log2,
                               stashed};

  A sums[kPack];
  for (A& sum : sums) sum.reset();
  if (A::kRunning || !merged) {
    walk.add(sums, fold.kind);
    if constexpr (A::kRunning) {
      team.scan(sums, shared);
    } else {
      team.reduce(sums, shared);
    }
  }
  if (is_long && merged) {
    const A* before = slot(A::kRunning ? task.chunk : 0);
    for (int c = 0; c < kPack; ++c) sums[c].merge(before[c]);
  } else if (is_long && team.lane() == 0) {
    A* part = slot(task.chunk);
    for (int c = 0; c < kPack; ++c) {
      part[c] = A::kRunning ? shared[c][team.thread_of(team.depth() - 1)] : sums[c];
    }
  }
  const bool writes = active && is_long == merged;

  if constexpr (A::kReduces) {
    if (reduces) {
      if (!writes || team.lane() != 0 || task.chunk != 0) return;
      Compute<T> results[kPack];
#pragma unroll
      for (int c = 0; c < kPack; ++c) results[c] = sums[c].result(task.length, fold.kind);
      return Pack<T, kPack>::write(fold.out + task.sequence * row_bytes + at, results);
    }
  }
  if constexpr (A::kMaps) {
    if (!writes) return;
#pragma unroll
    for (A& sum : sums) sum.seal(fold.kind);
    walk.map(sums, fold.kind);
  }
}

// Leaves in each slot what came before its chunk if the sum is running, else all in the first.
// Few windows hold the start of a long sequence, so a block first searches many at once.
template <class A>
__global__ void __launch_bounds__(kThreads)
    merge_chunks(const Fold fold, const Geometry shape, A* slots, Team team, int searchers) {
  __shared__ A shared[1][kThreads];
  __shared__ int64_t starts[kThreads];
  __shared__ int64_t lengths[kThreads];
  const int searcher = blockIdx.x % searchers;
  const int64_t window = searcher + int64_t{threadIdx.x} * searchers;
  const Task found =
      window < shape.windows ? slot_task(fold, 2 * window + 1, shape.chunk_rows) : Task{};
  starts[threadIdx.x] = found.start;
  lengths[threadIdx.x] = found.length;
  __syncthreads();

  const int64_t column = int64_t{blockIdx.x} / searchers * team.width() + team.across();
  for (int k = 0; searcher + int64_t{k} * searchers < shape.windows; ++k) {
    if (lengths[k] == 0) continue;
    const int64_t chunks =
        column < fold.columns ? ceil_div<int64_t>(lengths[k], shape.chunk_rows) : 0;
    const int64_t share = ceil_div<int64_t>(chunks, team.depth());
    const int64_t end = min((team.lane() + 1) * share, chunks);
    A* const later = slots + (slot_of(starts[k], 0, shape.chunk_rows) - 1) * fold.columns + column;
    const auto slot = [&](int64_t chunk) -> A& {
      return later[(2 * chunk + (chunk == 0)) * fold.columns];
    };
    A sum[1];
    sum[0].reset();
#pragma unroll 4
    for (int64_t chunk = team.lane() * share; chunk < end; ++chunk) sum[0].merge(slot(chunk));
    if constexpr (A::kRunning) {
      team.scan(sum, shared);
      for (int64_t chunk = team.lane() * share; chunk < end; ++chunk) {
        const A part = slot(chunk);
        slot(chunk) = sum[0];
        sum[0].merge(part);
      }
    } else {
      team.reduce(sum, shared);
      if (team.lane() == 0 && chunks > 0) slot(0) = sum[0];
    }
    __syncthreads();
  }
}

template <template <class> class Accumulator, class T>
struct Launcher {
  using A = Accumulator<Compute<T>>;

  static void run(const Fold& fold, void* scratch, const Device& device) {
    const CudaScope scope(device);
    const Geometry shape = geometry_of(fold);
    auto* slots = static_cast<A*>(scratch);
    constexpr int kPack = sizeof(T) <= 4 ? kPackBytes / sizeof(T) : 1;
    const auto launch = [&](int64_t tasks, bool merged) {
      const int64_t threads = tasks * shape.tiles
                              << (shape.team.width_log2 + shape.team.depth_log2);
      auto* kernel = shape.pack > 1 ? fold_chunks<A, T, kPack> : fold_chunks<A, T, 1>;
      const bool rereads = shape.pack > 1 && !is_reduction(fold.kind) && (A::kRunning || !merged);
      const int stashed = rereads ? kStashedPacks / (A::kTakesTwo ? 2 : 1) : 0;
      const int bytes = stashed * (A::kTakesTwo ? 2 : 1) * kThreads * kPackBytes;
      scope.launch(kernel, static_cast<unsigned>(ceil_div<int64_t>(threads, kThreads)), kThreads,
                   bytes, fold, shape, slots, tasks, merged, stashed);
    };
    launch(fold.sequences + (slots == nullptr ? 0 : shape.windows), false);
    if (slots == nullptr) return;

    const int width_log2 = std::min(log2_ceil(fold.columns), 3);
    const Team team{width_log2, log2_ceil(kThreads) - width_log2};
    const int64_t tiles = ceil_div<int64_t>(fold.columns, 1 << width_log2);
    const int64_t searchers =
        std::clamp(1024 / tiles, ceil_div<int64_t>(shape.windows, kThreads), shape.windows);
    scope.launch(merge_chunks<A>, static_cast<unsigned>(searchers * tiles), kThreads, 0, fold,
                 shape, slots, team, static_cast<int>(searchers));
    launch(2 * shape.windows, true);
  }
};

template <template <class> class Accumulator, class T>
struct SizeOf {
  static int64_t run() { return sizeof(Accumulator<Compute<T>>); }
};

}  // namespace

int64_t fold_scratch_bytes(const Fold& fold, int64_t longest, const Device& /*device*/) {
  const Geometry shape = geometry_of(fold);
  if (std::min(longest, fold.rows) <= shape.chunk_rows) return 0;
  return 2 * shape.windows * fold.columns * with_accumulator<SizeOf>(fold.kind, fold.dtype);
}

void fold_cuda(const Fold& fold, void* scratch, const Device& device) {
  with_accumulator<Launcher>(fold.kind, fold.dtype, fold, scratch, device);
}

}  // namespace varlen::ragged
