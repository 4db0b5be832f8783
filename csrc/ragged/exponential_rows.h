// The sums of exponentials of a chunk whose rows fill a vector, on a CPU. The peaks are found in a
// pass of their own, so that each value costs one exponential, which waits for no other.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "base/lanes_memory.h"
#include "ragged/accumulators.h"
#include "ragged/fold_chunk.h"

namespace varlen::ragged {
inline namespace VARLEN_LANES {

template <class T>
class ExponentialRows {
 public:
  using V = Lanes<T>;
  using A = Exponentials<V>;

  // As ChunkKernels::add. A block of rows stays in the cache from one pass to the other.
  static void add(const Chunk& chunk, A* sums) {
    std::array<A, kChunkColumns / kLength> later;
    for (int64_t row = 0; row < chunk.rows; row += block_rows(chunk)) {
      const Chunk block = block_at(chunk, row);
      A* part = row == 0 ? sums : later.data();
      find_peaks(block, part);
      sum_up<false>(block, part, block.rows);
      note_nans(block, part);
      for (int64_t v = 0; row > 0 && v < vectors(chunk); ++v) sums[v].merge(later[v]);
    }
  }

  // The softmax of a whole sequence. Its exponentials wait in the result until their sum is known,
  // so T must not be narrower than the arithmetic.
  static void softmax(const Chunk& chunk, A* sums) {
    static_assert(std::is_same_v<T, Compute<T>>);
    std::array<V, kChunkColumns / kLength> totals;
    std::fill_n(totals.begin(), vectors(chunk), V{});
    find_peaks(chunk, sums);
    // Block by block, which rounds less than one long sum.
    for (int64_t row = 0; row < chunk.rows; row += block_rows(chunk)) {
      sum_up<true>(block_at(chunk, row), sums, chunk.rows);
      for (int64_t v = 0; v < vectors(chunk); ++v) totals[v] += std::exchange(sums[v].sum, V{});
    }
    for (int64_t v = 0; v < vectors(chunk); ++v) totals[v] = T{1} / totals[v];
    scale(chunk, totals.data());
  }

 private:
  static constexpr int64_t kLength = kLanes<T>;
  static constexpr int64_t kBytes = kLength * sizeof(T);
  static constexpr int kBatch = 4;  // More rows at once do not fit AVX2's registers.
  static constexpr int64_t kBlockValues = 16 << 10;

  static int64_t vectors(const Chunk& chunk) { return ceil_div(chunk.columns, kLength); }

  static int64_t block_rows(const Chunk& chunk) {
    return std::clamp<int64_t>(kBlockValues / chunk.columns / kBatch * kBatch, 32, 256);
  }

  static Chunk block_at(Chunk chunk, int64_t row) {
    chunk.x += row * chunk.x_stride;
    if (!is_reduction(chunk.kind)) chunk.out += row * chunk.out_stride;
    chunk.rows = std::min(block_rows(chunk), chunk.rows - row);
    return chunk;
  }

  VARLEN_INLINE static V get(const char* from) { return load(reinterpret_cast<const T*>(from)); }
  VARLEN_INLINE static void put(char* to, V value) { store(reinterpret_cast<T*>(to), value); }

  // Calls body(a count of rows as a constant, the first of them, a vector's number, its offset in
  // bytes) until all is covered. A row's last vector overlaps the one before.
  template <int kCount, class Body>
  VARLEN_INLINE static void sweep(const Chunk& chunk, const Body& body, int64_t row = 0) {
    constexpr std::integral_constant<int, kCount> kRows;
    const int64_t last = (chunk.columns - kLength) * sizeof(T);
    for (; row + kCount <= chunk.rows; row += kCount) {
      int64_t v = 0;
      for (; v * kBytes < last; ++v) body(kRows, row, v, v * kBytes);
      body(kRows, row, v, last);
    }
    if constexpr (kCount > 1) sweep<kCount / 2>(chunk, body, row);
  }

  // Resets the sums. Passes over a NaN, which saves two instructions in three.
  [[gnu::noinline]] static void find_peaks(const Chunk& given, A* __restrict sums) {
    const Chunk chunk = given;
    for (int64_t v = 0; v < vectors(chunk); ++v) sums[v].reset();
    sweep<kBatch>(
        chunk, [&](auto count, int64_t row, int64_t v, int64_t at) __attribute__((always_inline)) {
          constexpr int kCount = count();
          V peak = sums[v].peak;
          VARLEN_UNROLL_ROWS
          for (int k = 0; k < kCount; ++k) {
            const V x = get(chunk.x + (row + k) * chunk.x_stride + at);
            peak = select(x > peak, x, peak);
          }
          sums[v].peak = peak;
        });
  }

  // A NaN and +inf both make the sum NaN, so the peak has to tell them apart.
  static void note_nans(const Chunk& chunk, A* __restrict sums) {
    V total{};
    for (int64_t v = 0; v < vectors(chunk); ++v) total += sums[v].sum;
    if (!is_nan(fold_lanes(total, Plus{}))) return;
    sweep<1>(chunk, [&](auto /*count*/, int64_t row, int64_t v, int64_t at) {
      sums[v].peak = maximum(sums[v].peak, get(chunk.x + row * chunk.x_stride + at));
    });
  }

  // Memory is idle during this arithmetic, so it fetches the rows `ahead` for the next find_peaks,
  // in the order of their addresses.
  template <bool kStores>
  [[gnu::noinline]] static void sum_up(const Chunk& given, A* __restrict sums, int64_t ahead) {
    const Chunk chunk = given;
    const int64_t row_bytes = chunk.columns * sizeof(T);
    const bool dense = chunk.x_stride == row_bytes && chunk.out_stride == row_bytes;
    sweep<kBatch>(
        chunk, [&](auto count, int64_t row, int64_t v, int64_t at) __attribute__((always_inline)) {
          constexpr int kCount = count();
          for (int64_t line = 0; dense && line < kCount * kBytes; line += 64) {
            const int64_t place = row * row_bytes + at * kCount + line;
            __builtin_prefetch(chunk.x + ahead * row_bytes + place, 0, 2);
            if (kStores) __builtin_prefetch(chunk.out + kBatch * row_bytes + place);
          }
          V terms[kCount];
          VARLEN_UNROLL_ROWS
          for (int k = 0; k < kCount; ++k) {
            terms[k] = get(chunk.x + (row + k) * chunk.x_stride + at) - sums[v].peak;
          }
          decay_all<false, kCount>(terms);
          V sum = terms[0];
          VARLEN_UNROLL_ROWS
          for (int k = 1; k < kCount; ++k) sum += terms[k];
          sums[v].sum += sum;
          if constexpr (kStores) {
            VARLEN_UNROLL_ROWS
            for (int k = 0; k < kCount; ++k) {
              put(chunk.out + (row + k) * chunk.out_stride + at, terms[k]);
            }
          }
        });
  }

  // From the last row back, since that is the likeliest to be in the cache.
  [[gnu::noinline]] static void scale(const Chunk& given, const V* __restrict factors) {
    const Chunk chunk = given;
    const int64_t last = (chunk.columns - kLength) * sizeof(T);
    for (int64_t row = chunk.rows - 1; row >= 0; --row) {
      char* out = chunk.out + row * chunk.out_stride;
      const V overlapping = get(out + last);  // before any of it is scaled
      int64_t v = 0;
      for (; v * kBytes < last; ++v) put(out + v * kBytes, get(out + v * kBytes) * factors[v]);
      put(out + last, overlapping * factors[v]);
    }
  }
};

}  // namespace VARLEN_LANES
}  // namespace varlen::ragged
