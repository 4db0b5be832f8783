#include "ragged/fold.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "base/parallel.h"
#include "ragged/fold_chunk.h"
#include "ragged/fold_cpu.h"
#include "ragged/streaming.h"

namespace varlen::ragged {
namespace {

constexpr int64_t kGrainValues = 16 << 10;

// What starting on a sequence costs, in values.
constexpr int64_t kSequenceValues = 64;

struct alignas(64) Line {
  char bytes[64];
};

struct Accumulators {
  Line lines[accumulator_bytes(kChunkColumns) / sizeof(Line)];
};

// What the folds of fold_cpu.h need besides a Fold.
struct Variant {
  ChunkKernels kernels;
  bool writes_tokens = false;
  double factor = 1;
  const int64_t* order = nullptr;
};

// Columns are cut into bands. Within a band, chunks stand on a line at the cost of what comes
// before them, and each thread takes those that begin on its stretch of the line.
class Folder {
 public:
  Folder(const Fold& fold, const Variant& variant)
      : fold_(fold),
        kernels_(variant.kernels),
        out_itemsize_(variant.writes_tokens ? sizeof(int64_t) : fold.itemsize),
        factor_(variant.factor),
        order_(variant.order),
        running_(fold.kind == FoldKind::cumsum || fold.kind == FoldKind::reverse_cumsum),
        band_columns_(std::min(fold.columns, kChunkColumns)),
        bands_(ceil_div(fold.columns, kChunkColumns)),
        chunk_rows_(std::clamp<int64_t>((1 << 20) / band_columns_, 2048, 16384)),
        sequence_cost_(1 + kSequenceValues / band_columns_),
        slot_bytes_(accumulator_bytes(band_columns_)),
        band_slots_(2 * ceil_div(fold.rows, chunk_rows_)) {}

  void run() {
    bool any_long = false;
    for (int64_t i = 0; i < fold_.sequences; ++i) any_long |= is_long(i);
    if (any_long) slots_.reset(new Line[bands_ * band_slots_ * slot_bytes_ / sizeof(Line)]);

    for_each_chunk([&](int64_t band, int64_t i, int64_t number, void* own) {
      const Chunk chunk = chunk_of(band, i, number);
      if (!is_long(i) && kernels_.at_once != nullptr && kernels_.at_once(chunk, own)) return;
      void* sums = is_long(i) ? slot(band, i, number) : own;
      kernels_.reset(chunk, sums);
      if (!running_ || is_long(i)) kernels_.add(chunk, sums);
      if (!is_long(i)) kernels_.write(chunk, sums);
    });
    if (!any_long) return;

    for (int64_t i = 0; i < fold_.sequences; ++i) {
      for (int64_t band = 0; is_long(i) && band < bands_; ++band) merge_chunks(band, i);
    }
    if (is_reduction(fold_.kind)) return;
    for_each_chunk([&](int64_t band, int64_t i, int64_t number, void* own) {
      if (!is_long(i)) return;
      std::memcpy(own, slot(band, i, running_ ? number : 0), slot_bytes_);
      kernels_.write(chunk_of(band, i, number), own);
    });
  }

 private:
  int64_t length(int64_t i) const { return fold_.offsets[i + 1] - fold_.offsets[i]; }
  bool is_long(int64_t i) const { return length(i) > chunk_rows_; }
  int64_t place(int64_t i) const { return fold_.offsets[i] + i * sequence_cost_; }

  void* slot(int64_t band, int64_t i, int64_t number) const {
    const int64_t index = band * band_slots_ + slot_of(fold_.offsets[i], number, chunk_rows_);
    return slots_.get() + index * slot_bytes_ / sizeof(Line);
  }

  Chunk chunk_of(int64_t band, int64_t i, int64_t number) const {
    const int64_t token = number * chunk_rows_;
    const int64_t direction = fold_.kind == FoldKind::reverse_cumsum && length(i) > 0 ? -1 : 1;
    const int64_t row = direction > 0 ? fold_.offsets[i] + token : fold_.offsets[i + 1] - 1 - token;
    const int64_t column_at = band * kChunkColumns * fold_.itemsize;
    const int64_t row_bytes = fold_.columns * fold_.itemsize;
    const int64_t out_row = is_reduction(fold_.kind) ? i : row;
    const int64_t x_row = order_ == nullptr ? row : 0;
    const auto end_of = [&](const char* data, int64_t stride) {
      return fold_.rows == 0 ? data : data + (fold_.rows - 1) * stride + row_bytes;
    };
    return {.kind = fold_.kind,
            .x = fold_.x + x_row * fold_.x_stride + column_at,
            .y = fold_.y + row * fold_.y_stride + column_at,
            .out = fold_.out + (out_row * fold_.columns + band * kChunkColumns) * out_itemsize_,
            .x_stride = direction * fold_.x_stride,
            .y_stride = direction * fold_.y_stride,
            .out_stride = direction * row_bytes,
            .rows = std::min(length(i) - token, chunk_rows_),
            .columns = std::min(fold_.columns - band * kChunkColumns, kChunkColumns),
            .sequence_rows = length(i),
            .x_end = end_of(fold_.x, fold_.x_stride),
            .y_end = end_of(fold_.y, fold_.y_stride),
            .streams = is_worth_streaming(fold_.out, fold_.rows, row_bytes),
            .token = token,
            .factor = factor_,
            .order = order_ == nullptr ? nullptr : order_ + row,
            .order_end = order_ == nullptr ? nullptr : order_ + fold_.rows};
  }

  // Calls body(band, sequence, the chunk's number, the thread's own accumulators).
  template <class Body>
  void for_each_chunk(const Body& body) const {
    const int64_t line = place(fold_.sequences);
    parallel_for(bands_ * line, kGrainValues / band_columns_, [&](int64_t begin, int64_t end) {
      Accumulators own;
      for (int64_t band = begin / line; band * line < end; ++band) {
        const int64_t low = std::max<int64_t>(begin - band * line, 0);
        const int64_t high = std::min(end - band * line, line);
        for (int64_t i = sequence_at(low); place(i) < high; ++i) {
          int64_t number = place(i) < low ? ceil_div(low - place(i), chunk_rows_) : 0;
          const int64_t limit = std::min(std::max<int64_t>(length(i), 1), high - place(i));
          for (; number * chunk_rows_ < limit; ++number) body(band, i, number, &own);
        }
      }
      finish_streaming();
    });
  }

  int64_t sequence_at(int64_t position) const {
    int64_t low = 0;
    for (int64_t high = fold_.sequences; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (place(middle) <= position ? low : high) = middle;
    }
    return low;
  }

  // Leaves in each slot what came before its chunk if the sum is running, else all in the first.
  void merge_chunks(int64_t band, int64_t i) const {
    const Chunk first = chunk_of(band, i, 0);
    Accumulators total;
    Accumulators part;
    kernels_.reset(first, &total);
    for (int64_t number = 0; number * chunk_rows_ < length(i); ++number) {
      std::memcpy(&part, slot(band, i, number), slot_bytes_);
      if (running_) std::memcpy(slot(band, i, number), &total, slot_bytes_);
      kernels_.merge(first, &total, &part);
    }
    if (is_reduction(fold_.kind)) {
      kernels_.write(first, &total);
    } else if (!running_) {
      std::memcpy(slot(band, i, 0), &total, slot_bytes_);
    }
  }

  Fold fold_;
  ChunkKernels kernels_;
  int64_t out_itemsize_;
  double factor_;
  const int64_t* order_;
  bool running_;
  int64_t band_columns_;
  int64_t bands_;
  int64_t chunk_rows_;
  int64_t sequence_cost_;
  int64_t slot_bytes_;
  int64_t band_slots_;
  std::unique_ptr<Line[]> slots_;
};

}  // namespace

void fold_cpu(const Fold& fold) { fold_in_order(fold, nullptr); }

void fold_in_order(const Fold& fold, const int64_t* order) {
  const auto choose = [&](auto level) { return chunk_kernels<level()>(fold.kind, fold.dtype); };
  Folder(fold, {.kernels = with_cpu_level(choose), .order = order}).run();
}

void find_extremes(const Fold& fold) {
  const auto choose = [&](auto level) { return extreme_kernels<level()>(fold.kind, fold.dtype); };
  Folder(fold, {.kernels = with_cpu_level(choose), .writes_tokens = true}).run();
}

void discount(const Fold& fold, double factor) {
  const auto choose = [&](auto level) { return discount_kernels<level()>(fold.dtype); };
  Folder(fold, {.kernels = with_cpu_level(choose), .factor = factor}).run();
}

}  // namespace varlen::ragged
