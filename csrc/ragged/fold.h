// The kernel that folds each sequence, column by column: reductions, softmax and running sums.
//
// A long sequence is cut into chunks of a fixed number of rows, counted from its start, and their
// results are merged in a fixed order. So work is split by rows, and yet no bit of the result
// depends on the threads.
#pragma once

#include <cstdint>

#include "base/cpu_level.h"
#include "base/device.h"
#include "base/dtype.h"

namespace varlen::ragged {

// Python has the same numbers, in _fold.py.
enum class FoldKind : uint8_t {
  sum,
  mean,
  prod,
  max,
  min,
  logsumexp,
  softmax,  // from here on, the result has a row for each token
  log_softmax,
  cumsum,
  reverse_cumsum,
  softmax_grad,  // x is the forward result, and y its gradient
  log_softmax_grad,
};

constexpr bool is_reduction(FoldKind kind) { return kind < FoldKind::softmax; }
constexpr bool takes_two(FoldKind kind) { return kind >= FoldKind::softmax_grad; }

struct Fold {
  FoldKind kind;
  DType dtype;
  int64_t itemsize;
  const char* x;
  const char* y;     // x again, unless the kind takes two
  char* out;         // contiguous
  int64_t x_stride;  // bytes from row to row
  int64_t y_stride;
  int64_t rows;
  int64_t columns;
  const int64_t* offsets;
  int64_t sequences;
};

// Where the result of a chunk of a long sequence waits to be merged. Any stretch of `chunk_rows`
// rows holds the start of at most one such first chunk, and of at most one later chunk.
VARLEN_INLINE int64_t slot_of(int64_t sequence_start, int64_t chunk, int64_t chunk_rows) {
  return 2 * (sequence_start / chunk_rows + chunk) + (chunk == 0 ? 1 : 0);
}

void fold_cpu(const Fold& fold);

// The scratch memory that fold_cuda needs. `longest` is at least the longest length.
int64_t fold_scratch_bytes(const Fold& fold, int64_t longest, const Device& device);
void fold_cuda(const Fold& fold, void* scratch, const Device& device);

}  // namespace varlen::ragged
