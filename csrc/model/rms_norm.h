// y = x / rms(x) * (offset + weight), over rows, computed in float and rounded once.
#pragma once

#include "base/cpu_level.h"
#include "base/tensor.h"
#include "model/mixed_types.h"

namespace varlen {

// The weight's gradient is summed over bands of this many rows, so that it needs no atomic adds.
inline constexpr int kNormBand = 8;

// x and y are [N, D], weight [D], and `scales` float [N] gets 1 / rms.
void rms_norm(const TensorView& x, const TensorView& weight, float epsilon, float offset,
              const TensorView& y, const TensorView& scales);

// `band_grads` is float [ceil(N / kNormBand), D]; its rows sum to the weight's gradient.
void rms_norm_backward(const TensorView& x, const TensorView& weight, float offset,
                       const TensorView& y_grad, const TensorView& scales, const TensorView& x_grad,
                       const TensorView& band_grads);

struct RmsNorm {
  DType x_dtype, weight_dtype, y_dtype;
  int64_t rows, width;
  float epsilon, offset;
  const void* x;
  const void* weight;
  void* y;  // in backward, its gradient
  float* scales;
  void* x_grad = nullptr;  // set only in backward
  float* band_grads = nullptr;

  // Calls body with the types of x, weight and y.
  template <class Body>
  void with_types(Body&& body) const {
    with_single_or_narrower(y_dtype, [&]<class Y>(std::type_identity<Y> y_type) {
      with_same_or_single<Y>(y_dtype, x_dtype, [&](auto x_type) {
        with_same_or_single<Y>(y_dtype, weight_dtype,
                               [&](auto weight_type) { body(x_type, weight_type, y_type); });
      });
    });
  }
};

template <CpuLevel>
void run_on_cpu(const RmsNorm& job);
void run_on_cuda(const RmsNorm& job, const Device& device);

}  // namespace varlen
