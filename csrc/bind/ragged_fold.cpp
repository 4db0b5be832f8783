#include <algorithm>
#include <vector>

#include "bind/ragged.h"
#include "ragged/fold.h"

namespace varlen::ragged {
namespace {

using namespace nb::literals;

int64_t row_stride(const TensorView& tensor, int64_t row_bytes) {
  return tensor.shape[0] > 1 ? tensor.strides[0] * tensor.itemsize : row_bytes;
}

// `y` is None unless the kind takes two tensors. `longest` is at least the longest length.
TensorObject fold_rows(nb::handle x_tensor, nb::handle y_tensor, const TensorView& offsets,
                       int64_t longest, int code) {
  require(code >= 0 && code <= static_cast<int>(FoldKind::log_softmax_grad), "bad kind of fold");
  const auto kind = static_cast<FoldKind>(code);
  Held x(x_tensor);
  x.make_dense(1);
  Held y = takes_two(kind) ? Held(y_tensor) : x;
  y.make_dense(1);
  require(x.view.ndim() > 0 && std::ranges::equal(x.view.shape, y.view.shape) &&
              x.view.dtype == y.view.dtype && x.view.device == y.view.device,
          "expected tensors of at least 1 dimension, and of one shape, dtype and device");
  const int64_t rows = x.view.shape[0];
  const int64_t sequences = count_sequences(offsets, rows, x.view.device);

  std::vector<int64_t> shape(x.view.shape.begin(), x.view.shape.end());
  if (is_reduction(kind)) shape[0] = sequences;
  const Held out = new_tensor(x, shape);
  if (out.view.numel() == 0) return out.object;

  const int64_t columns = out.view.numel() / shape[0];
  const int64_t row_bytes = columns * x.view.itemsize;
  const Fold fold{.kind = kind,
                  .dtype = x.view.dtype,
                  .itemsize = x.view.itemsize,
                  .x = x.view.as<char>(),
                  .y = y.view.as<char>(),
                  .out = out.view.as<char>(),
                  .x_stride = row_stride(x.view, row_bytes),
                  .y_stride = row_stride(y.view, row_bytes),
                  .rows = rows,
                  .columns = columns,
                  .offsets = offsets.as<int64_t>(),
                  .sequences = sequences};
  with_device(
      x.view.device, [&] { run_on_cpu(rows * row_bytes, [&] { fold_cpu(fold); }); },
      [&](const auto& device) {
        const int64_t bytes = fold_scratch_bytes(fold, longest, device);
        if (bytes == 0) return fold_cuda(fold, nullptr, device);
        const Held scratch = new_scratch(x, bytes);
        fold_cuda(fold, scratch.view.data, device);
      });
  return out.object;
}

void bind(nb::module_& module) {
  module.def("ragged_fold", fold_rows, "x"_a, "y"_a.none(), "offsets"_a, "longest"_a, "kind"_a);
}

const Binder kBinder(bind);

}  // namespace
}  // namespace varlen::ragged
