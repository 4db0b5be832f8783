#include "model/rotary.h"

#include "model/launch.h"

namespace varlen {

void rotate(const TensorView& x, const TensorView& cos, const TensorView& sin, bool inverse,
            const TensorView& y) {
  require(x.ndim() == 3 && x.shape[2] % 2 == 0 && x.is_contiguous() && is_dense_like(y, x) &&
              y.dtype == x.dtype,
          "rotate: the input and the result must be dense [T, heads, D], with D even");
  const int64_t tokens = x.shape[0];
  const int64_t width = x.shape[2];
  require(is_dense(cos, x.device, {tokens, width}) && is_dense(sin, x.device, {tokens, width}) &&
              cos.dtype == sin.dtype,
          "rotate: cos and sin must both be [", tokens, ", ", width, "], on the input's device");
  if (x.numel() == 0) return;
  launch(Rotary{x.dtype, cos.dtype, tokens, x.shape[1], width / 2, inverse ? -1.0F : 1.0F, x.data,
                cos.data, sin.data, y.data},
         y);
}

}  // namespace varlen
