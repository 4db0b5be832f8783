#include "ragged/fold_chunk.h"

#include <algorithm>
#include <array>

#include "base/lanes_memory.h"
#include "ragged/accumulators.h"
#include "ragged/copy_short.h"
#include "ragged/exponential_rows.h"
#include "ragged/streaming.h"

namespace varlen::ragged {
namespace {

// Rows taken in at once. A softmax of one vector a row rescales its sum once for each such batch.
constexpr int kBatch = 8;

// How far ahead of its use a row is asked for, where rows lie in another order.
constexpr int64_t kAheadBytes = 4096;

// A chunk is *wide* if a row fills a vector; its last vector then overlaps the one before. It is
// *flat* if a vector holds several whole rows. Otherwise a vector holds one row and idle lanes.
template <template <class> class Accumulator, class T>
struct Kernels {
  using V = std::conditional_t<std::is_integral_v<T>, T, Lanes<T>>;
  using A = Accumulator<V>;
  static constexpr int64_t kLength = kWidth<V>;
  static constexpr int64_t kBytes = kLength * sizeof(T);
  static constexpr bool kExponential = std::is_same_v<A, Exponentials<V>>;

  static ChunkKernels run() { return {reset, add, merge, write, at_once}; }

  // 16 bits are too few to hold softmax's exponentials, which are then computed twice.
  static bool at_once(const Chunk& chunk, void* accumulators) {
    if constexpr (kExponential && sizeof(T) > 2) {
      if (chunk.kind == FoldKind::softmax && chunk.columns >= kLength) {
        ExponentialRows<T>::softmax(chunk, static_cast<A*>(accumulators));
        return true;
      }
    }
    return false;
  }

  static int64_t vectors(const Chunk& chunk) { return ceil_div(chunk.columns, kLength); }

  static bool is_flat(const Chunk& chunk) {
    const int64_t dense = chunk.columns * sizeof(T);
    return !A::kRunning && chunk.order == nullptr && (chunk.columns & (chunk.columns - 1)) == 0 &&
           chunk.x_stride == dense && chunk.y_stride == dense && chunk.out_stride == dense;
  }

  VARLEN_INLINE static V get(const char* from) {
    if constexpr (kLength == 1) {
      return *reinterpret_cast<const T*>(from);
    } else {
      return load(reinterpret_cast<const T*>(from));
    }
  }

  VARLEN_INLINE static void put(char* to, V value) {
    if constexpr (kLength == 1) {
      *reinterpret_cast<T*>(to) = value;
    } else {
      store(reinterpret_cast<T*>(to), value);
    }
  }

  [[gnu::noinline]] static V get_last(const char* from, int64_t count) {
    alignas(T) char staged[kBytes] = {};
    std::memcpy(staged, from, count * sizeof(T));
    return get(staged);
  }

  // `count` values, then neutral lanes. Reading too much and masking is by far the quicker way.
  VARLEN_INLINE static V get_some(const char* from, int64_t count, const char* end) {
    Bits<V> lane{};
    for (int k = 0; k < kLength; ++k) lane[k] = k;
    const V value = end - from >= kBytes ? get(from) : get_last(from, count);
    return select(lane < static_cast<Scalar<Bits<V>>>(count), value, V{} + A::kNeutral);
  }

  VARLEN_INLINE static void put_some(char* to, V value, int64_t count) {
    alignas(T) char staged[kBytes];
    put(staged, value);
    copy_short<kBytes / 2>(to, staged, count * sizeof(T));
  }

  static void reset(const Chunk& chunk, void* accumulators) {
    for (int64_t v = 0; v < vectors(chunk); ++v) static_cast<A*>(accumulators)[v].reset();
  }

  static void merge(const Chunk& chunk, void* accumulators, const void* later) {
    for (int64_t v = 0; v < vectors(chunk); ++v) {
      static_cast<A*>(accumulators)[v].merge(static_cast<const A*>(later)[v]);
    }
  }

  // Adds kCount rows from `row` on, a vector of columns at a time.
  template <int kCount>
  VARLEN_INLINE static void add_rows(const Chunk& chunk, int64_t row, A* __restrict sums) {
    const int64_t last = (chunk.columns - kLength) * sizeof(T);
    const char* x_row = chunk.x + row * chunk.x_stride;
    const char* y_row = chunk.y + row * chunk.y_stride;
    const bool dense = chunk.x_stride == chunk.columns * static_cast<int64_t>(sizeof(T));
    for (int64_t v = 0; v < vectors(chunk); ++v) {
      const int64_t at = std::min(v * kBytes, last);
      // Streams as short as a row end before the hardware's prefetcher has found them. So the next
      // rows are asked for in the order of their addresses, at the pace at which these are used.
      for (int64_t line = 0; dense && line < kCount * kBytes; line += 64) {
        __builtin_prefetch(x_row + (chunk.x_stride + at) * kCount + line);
        if (A::kTakesTwo) __builtin_prefetch(y_row + (chunk.y_stride + at) * kCount + line);
      }
      V x[kCount];
      V y[kCount];
      VARLEN_UNROLL_ROWS
      for (int k = 0; k < kCount; ++k) {
        x[k] = get(x_row + at + k * chunk.x_stride);
        y[k] = A::kTakesTwo ? get(y_row + at + k * chunk.y_stride) : x[k];
      }
      sums[v].template add<false>(x, y, chunk.kind);
    }
  }

  // The same through the chunk's order. The rows `ahead` of these may be another sequence's.
  template <int kCount>
  VARLEN_INLINE static void add_ordered_rows(const Chunk& chunk, int64_t row, int64_t ahead,
                                             A* __restrict sums) {
    const int64_t last = (chunk.columns - kLength) * sizeof(T);
    const int64_t* order = chunk.order + row;
    const int64_t* later = order + std::min(ahead, chunk.order_end - order - kCount);
    for (int64_t v = 0; v < vectors(chunk); ++v) {
      const int64_t at = std::min(v * kBytes, last);
      if (at % 64 == 0 || at == last) {
        VARLEN_UNROLL_ROWS
        for (int k = 0; k < kCount; ++k)
          __builtin_prefetch(chunk.x + later[k] * chunk.x_stride + at);
      }
      V x[kCount];
      VARLEN_UNROLL_ROWS
      for (int k = 0; k < kCount; ++k) x[k] = get(chunk.x + order[k] * chunk.x_stride + at);
      sums[v].template add<false>(x, x, chunk.kind);
    }
  }

  // Calls body(a count of rows as a constant, the first of them) until all are taken.
  template <class Body>
  VARLEN_INLINE static void in_batches(int64_t rows, const Body& body) {
    int64_t row = 0;
    for (; row + kBatch <= rows; row += kBatch) body(std::integral_constant<int, kBatch>{}, row);
    const int64_t left = rows - row;
    if (left & 4) body(std::integral_constant<int, 4>{}, row);
    if (left & 2) body(std::integral_constant<int, 2>{}, row + (left & 4));
    if (left & 1) body(std::integral_constant<int, 1>{}, rows - 1);
  }

  [[gnu::noinline]] static void add_wide(const Chunk& given, A* __restrict sums) {
    const Chunk chunk = given;
    in_batches(
        chunk.rows, [&](auto count, int64_t row)
                        __attribute__((always_inline)) { add_rows<count()>(chunk, row, sums); });
  }

  [[gnu::noinline]] static void add_ordered(const Chunk& given, A* __restrict sums) {
    const Chunk chunk = given;
    const int64_t ahead = std::max<int64_t>(kAheadBytes / (chunk.columns * sizeof(T)), kBatch);
    in_batches(
        chunk.rows, [&](auto count, int64_t row) __attribute__((always_inline)) {
          add_ordered_rows<count()>(chunk, row, ahead, sums);
        });
  }

  [[gnu::noinline]] static void map_wide(const Chunk& given, A* __restrict sums) {
    const Chunk chunk = given;
    const int64_t last = (chunk.columns - kLength) * sizeof(T);
    for (int64_t row = 0; row < chunk.rows; ++row) {
      for (int64_t v = 0; v < vectors(chunk); ++v) {
        const int64_t at = std::min(v * kBytes, last);
        const char* from = chunk.x + row * chunk.x_stride + at;
        if (A::kRunning) __builtin_prefetch(from + 2 * chunk.x_stride);
        const V x = get(from);
        const V y = A::kTakesTwo ? get(chunk.y + row * chunk.y_stride + at) : x;
        alignas(T) char mapped[kBytes];
        put(mapped, sums[v].template map<false>(x, y, chunk.kind));
        char* to = chunk.out + row * chunk.out_stride + at;
        if (chunk.streams) {
          stream<kBytes>(to, mapped);
        } else {
          std::memcpy(to, mapped, kBytes);
        }
      }
    }
  }

  // Merges the lanes that are a multiple of `columns` apart, and leaves the result in each.
  template <int kDistance = kLength / 2>
  VARLEN_INLINE static void merge_lanes(A& sums, int64_t columns) {
    if constexpr (kDistance > 0) {
      if (kDistance < columns) return;
      auto parts = reinterpret<std::array<V, sizeof(A) / sizeof(V)>>(sums);
      for (V& part : parts) part = swapped<kDistance>(part, std::make_index_sequence<kLength>{});
      sums.merge(reinterpret<A>(parts));
      merge_lanes<kDistance / 2>(sums, columns);
    }
  }

  template <int kDistance, size_t... kLane>
  VARLEN_INLINE static V swapped(V x, std::index_sequence<kLane...> /*lanes*/) {
    return V{x[kLane ^ kDistance]...};
  }

  static int64_t whole_vectors(const Chunk& flat) { return flat.rows * flat.columns / kLength; }

  // A flat chunk is a wide one of one vector a row, and then at most one narrow row.
  static Chunk flat_body(Chunk chunk) {
    chunk.rows = whole_vectors(chunk);
    chunk.columns = kLength;
    chunk.x_stride = chunk.y_stride = chunk.out_stride = kBytes;
    return chunk;
  }

  VARLEN_INLINE static Chunk flat_tail(Chunk chunk) {
    const int64_t body_bytes = whole_vectors(chunk) * kBytes;
    chunk.x += body_bytes;
    chunk.y += body_bytes;
    if (!is_reduction(chunk.kind)) chunk.out += body_bytes;
    chunk.columns = chunk.rows * chunk.columns % kLength;
    chunk.rows = chunk.columns > 0 ? 1 : 0;
    return chunk;
  }

  static void add(const Chunk& chunk, void* accumulators) {
    A* sums = static_cast<A*>(accumulators);
    if constexpr (!A::kMaps) {
      if (chunk.order != nullptr && chunk.columns >= kLength) return add_ordered(chunk, sums);
    }
    if constexpr (kExponential) {
      if (chunk.columns > kLength) return ExponentialRows<T>::add(chunk, sums);
    }
    if (chunk.columns >= kLength) return add_wide(chunk, sums);
    if constexpr (kLength > 1) {
      const bool flat = is_flat(chunk);
      if (flat && whole_vectors(chunk) > 0) add_wide(flat_body(chunk), sums);
      const Chunk rest = flat ? flat_tail(chunk) : chunk;
      A running = *sums;
      for (int64_t row = 0; row < rest.rows; ++row) {
        const int64_t x_row = rest.order == nullptr ? row : rest.order[row];
        const V x[1] = {get_some(rest.x + x_row * rest.x_stride, rest.columns, rest.x_end)};
        const V y[1] = {
            A::kTakesTwo ? get_some(rest.y + row * rest.y_stride, rest.columns, rest.y_end) : x[0]};
        running.template add<false>(x, y, rest.kind);
      }
      if (flat) merge_lanes(running, chunk.columns);
      *sums = running;
    }
  }

  static void write(const Chunk& given, void* accumulators) {
    const Chunk chunk = given;
    A* __restrict sums = static_cast<A*>(accumulators);
    if constexpr (A::kReduces) {
      if (!A::kMaps || is_reduction(chunk.kind)) return write_result(chunk, sums);
    }
    if constexpr (A::kMaps) {
      for (int64_t v = 0; v < vectors(chunk); ++v) sums[v].seal(chunk.kind);
      if (chunk.columns >= kLength) return map_wide(chunk, sums);
      if constexpr (kLength > 1) map_narrow(chunk, *sums);
    }
  }

  VARLEN_INLINE static void write_result(const Chunk& chunk, const A* sums) {
    for (int64_t v = 0; v < vectors(chunk); ++v) {
      const V value = sums[v].result(chunk.sequence_rows, chunk.kind);
      if (chunk.columns >= kLength) {
        put(chunk.out + std::min(v * kLength, chunk.columns - kLength) * sizeof(T), value);
      } else {
        put_some(chunk.out, value, chunk.columns);
      }
    }
  }

  VARLEN_INLINE static void map_narrow(Chunk chunk, A sums) {
    if (is_flat(chunk)) {
      A copy = sums;
      if (whole_vectors(chunk) > 0) map_wide(flat_body(chunk), &copy);
      chunk = flat_tail(chunk);
    }
    for (int64_t row = 0; row < chunk.rows; ++row) {
      const V x = get_some(chunk.x + row * chunk.x_stride, chunk.columns, chunk.x_end);
      const V y =
          A::kTakesTwo ? get_some(chunk.y + row * chunk.y_stride, chunk.columns, chunk.y_end) : x;
      put_some(chunk.out + row * chunk.out_stride, sums.template map<false>(x, y, chunk.kind),
               chunk.columns);
    }
  }
};

}  // namespace

template <>
ChunkKernels chunk_kernels<kCpuLevel>(FoldKind kind, DType dtype) {
  return with_accumulator<Kernels>(kind, dtype);
}

}  // namespace varlen::ragged
