// PReLU's backward pass, with most of the sum behind the weight's gradient done on the way.
#pragma once

#include <cstdint>

#include "base/cpu_level.h"
#include "base/tensor.h"

namespace varlen::activation {

// `x`, `grad` and `x_grad` are read as rows as wide as `factors`; the last row may be shorter.
// Row p of `sums`, [parts, width] in float32 or float64, gets the factors' gradients over the p-th
// run of ceil(rows / parts) rows. All are contiguous and aligned to 16 bytes, and the width and the
// size of `x` are multiples of 32.
void prelu_sums(const TensorView& x_grad, const TensorView& sums, const TensorView& x,
                const TensorView& factors, const TensorView& grad);

struct PreluSums {
  DType dtype;
  void* x_grad;
  void* sums;
  const void* x;
  const void* factors;
  const void* grad;
  int64_t count;
  int64_t width;
  int64_t parts;
  int64_t span;  // the elements of x in one part
};

// For the elements [begin, end) of `sums`, both multiples of 32.
template <CpuLevel>
void prelu_sums_on_cpu(const PreluSums& job, int64_t begin, int64_t end);

void prelu_sums_on_cuda(const PreluSums& job, const Device& device);

}  // namespace varlen::activation
