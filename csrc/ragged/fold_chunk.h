// The CPU's fold has two halves: fold.cpp decides who does which chunk, and the vector code in
// *_chunk.simd.cpp does one chunk at a time.
#pragma once

#include "ragged/fold.h"

namespace varlen::ragged {

// A chunk spans at most this many columns, so that their accumulators stay in the L1 cache.
inline constexpr int64_t kChunkColumns = 1024;

// Room for the accumulators of so many columns, whatever their type.
constexpr int64_t accumulator_bytes(int64_t columns) {
  return ceil_div<int64_t>(columns, 16) * 256;
}

struct Chunk {
  FoldKind kind;
  const char* x;
  const char* y;
  char* out;
  int64_t x_stride;  // in bytes, and negative for a reverse running sum
  int64_t y_stride;
  int64_t out_stride;
  int64_t rows;
  int64_t columns;
  int64_t sequence_rows;
  const char* x_end;  // memory up to here may be read, though it is not the chunk's
  const char* y_end;
  bool streams;   // see streaming.h
  int64_t token;  // the first row's place in its sequence
  double factor;
  const int64_t* order;  // if there is one, row `k` is `order[k]` strides from x
  const int64_t* order_end;
};

// Each takes the accumulators of the chunk's columns, aligned to 64 bytes.
struct ChunkKernels {
  void (*reset)(const Chunk& chunk, void* accumulators);
  void (*add)(const Chunk& chunk, void* accumulators);  // once, after reset
  void (*merge)(const Chunk& chunk, void* accumulators, const void* later);
  void (*write)(const Chunk& chunk, void* accumulators);  // uses them up
  // May do a whole sequence in a quicker way than the three steps, and says whether it did.
  bool (*at_once)(const Chunk& chunk, void* accumulators) = nullptr;
};

template <CpuLevel>
ChunkKernels chunk_kernels(FoldKind kind, DType dtype);
template <CpuLevel>
ChunkKernels extreme_kernels(FoldKind kind, DType dtype);
template <CpuLevel>
ChunkKernels discount_kernels(DType dtype);

}  // namespace varlen::ragged
