#include "activation/prelu_sums.h"

#include "base/parallel.h"

namespace varlen::activation {

void prelu_sums(const TensorView& x_grad, const TensorView& sums, const TensorView& x,
                const TensorView& factors, const TensorView& grad) {
  const int64_t count = x.numel();
  const int64_t width = factors.numel();
  for (const TensorView* tensor : {&x_grad, &sums, &x, &factors, &grad}) {
    const DType dtype = tensor == &sums && x.itemsize == 2 ? DType::f32 : x.dtype;
    require(tensor->dtype == dtype && tensor->device == x.device && tensor->is_contiguous() &&
                reinterpret_cast<uintptr_t>(tensor->data) % 16 == 0 && tensor->numel() > 0 &&
                tensor->numel() % 32 == 0,
            "prelu: a tensor has the wrong dtype, device, layout or size for summing");
  }
  require(x_grad.numel() == count && grad.numel() == count && sums.numel() % width == 0,
          "prelu: the tensors' sizes do not fit together");
  const int64_t parts = sums.numel() / width;
  const PreluSums job{.dtype = x.dtype,
                      .x_grad = x_grad.data,
                      .sums = sums.data,
                      .x = x.data,
                      .factors = factors.data,
                      .grad = grad.data,
                      .count = count,
                      .width = width,
                      .parts = parts,
                      .span = ceil_div(ceil_div(count, width), parts) * width};
  const auto on_cpu = [&](int64_t begin, int64_t end) {
    with_cpu_level([&](auto level) { prelu_sums_on_cpu<level()>(job, begin, end); });
  };
  with_device(
      x.device, [&] { parallel_for(sums.numel(), 1024, on_cpu); },
      [&](const auto& device) { prelu_sums_on_cuda(job, device); });
}

}  // namespace varlen::activation
