#pragma once

#include <algorithm>
#include <initializer_list>

#include "base/cpu_level.h"
#include "base/huge_pages.h"
#include "base/tensor.h"

namespace varlen {

// Whether `tensor` is dense, on `device`, and of this shape.
inline bool is_dense(const TensorView& tensor, const Device& device,
                     std::initializer_list<int64_t> shape) {
  return tensor.device == device && tensor.is_contiguous() &&
         std::equal(shape.begin(), shape.end(), tensor.shape.begin(), tensor.shape.end());
}

inline bool is_dense_like(const TensorView& tensor, const TensorView& other) {
  return tensor.device == other.device && tensor.is_contiguous() && tensor.numel() == other.numel();
}

// Runs a job that writes `result`, on the result's device.
template <class Job>
void launch(const Job& job, const TensorView& result) {
  const Device& device = result.device;
  if (!device.cuda) prefer_huge_pages(result.data, result.numel() * result.itemsize);
  with_device(
      device, [&] { with_cpu_level([&](auto level) { run_on_cpu<level()>(job); }); },
      [&](const auto& cuda) { run_on_cuda(job, cuda); });
}

}  // namespace varlen
