#include "model/rms_norm.h"

#include "model/launch.h"

namespace varlen {
namespace {

RmsNorm describe(const TensorView& x, const TensorView& weight, float epsilon, float offset,
                 const TensorView& y, const TensorView& scales) {
  require(x.ndim() > 0 && x.shape.back() > 0, "rms_norm: the input must have a last dimension");
  const int64_t width = x.shape.back();
  const int64_t rows = x.numel() / width;
  require(is_dense(weight, x.device, {width}), "rms_norm: the input has width ", width,
          ", so the weight must too, and be on its device");
  require(x.is_contiguous() && is_dense_like(y, x) && is_dense(scales, x.device, {rows}) &&
              scales.dtype == DType::f32,
          "rms_norm: the buffers do not fit the input");
  return {x.dtype,     weight.dtype, y.dtype,           rows, width, epsilon, offset, x.data,
          weight.data, y.data,       scales.as<float>()};
}

}  // namespace

void rms_norm(const TensorView& x, const TensorView& weight, float epsilon, float offset,
              const TensorView& y, const TensorView& scales) {
  const RmsNorm job = describe(x, weight, epsilon, offset, y, scales);
  if (job.rows > 0) launch(job, y);
}

void rms_norm_backward(const TensorView& x, const TensorView& weight, float offset,
                       const TensorView& y_grad, const TensorView& scales, const TensorView& x_grad,
                       const TensorView& band_grads) {
  RmsNorm job = describe(x, weight, 0, offset, y_grad, scales);
  require(is_dense_like(x_grad, x) && x_grad.dtype == x.dtype && band_grads.dtype == DType::f32 &&
              is_dense(band_grads, x.device, {ceil_div<int64_t>(job.rows, kNormBand), job.width}),
          "rms_norm: the gradients' buffers do not fit the input");
  job.x_grad = x_grad.data;
  job.band_grads = band_grads.as<float>();
  if (job.rows > 0) launch(job, x_grad);
}

}  // namespace varlen
