#include "model/cross_entropy.h"

#include "model/launch.h"

namespace varlen {

void cross_entropy(const TensorView& logits, const TensorView& targets, const TensorView& losses) {
  require(logits.ndim() == 2 && logits.shape[1] > 0 && logits.is_contiguous(1),
          "cross_entropy: the logits must be [N, V] with dense rows");
  const int64_t rows = logits.shape[0];
  const int64_t columns = logits.shape[1];
  require(is_dense(targets, logits.device, {rows}) && targets.dtype == DType::i64,
          "cross_entropy: the targets must be int64 [N], on the logits' device");
  require(is_dense(losses, logits.device, {rows}) &&
              losses.dtype == (logits.dtype == DType::f64 ? DType::f64 : DType::f32),
          "cross_entropy: the losses must be [N] and at least float32, on the logits' device");
  if (rows == 0) return;
  const auto* ids = targets.as<const int64_t>();
  if (!logits.device.cuda) {
    for (int64_t row = 0; row < rows; ++row) {
      require(ids[row] >= 0 && ids[row] < columns, "a label is ", ids[row],
              ", but the model's vocabulary has ", columns, " entries");
    }
  }
  launch(
      CrossEntropy{logits.dtype, logits.data, rows, columns, logits.strides[0], ids, losses.data},
      losses);
}

}  // namespace varlen
