// Softmax cross-entropy and its gradient, in the logits' own memory.
#pragma once

#include "base/cpu_level.h"
#include "base/tensor.h"

namespace varlen {

// For logits [N, V] with dense rows and targets [N], writes each row's loss to `losses` [N], and
// replaces the row by softmax(row) - onehot(target). A target outside [0, V) is an error on the
// CPU, and a loss of NaN on CUDA.
void cross_entropy(const TensorView& logits, const TensorView& targets, const TensorView& losses);

struct CrossEntropy {
  DType dtype;
  void* logits;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  const int64_t* targets;
  void* losses;
};

template <CpuLevel>
void run_on_cpu(const CrossEntropy& job);
void run_on_cuda(const CrossEntropy& job, const Device& device);

}  // namespace varlen
