#include "activation/layout.h"

#include <algorithm>
#include <string>

#include "base/error.h"

namespace varlen::activation {
namespace {

std::string shape_text(const TensorView& tensor) {
  std::string text;
  for (int64_t size : tensor.shape) text += message(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

void require_alike(const TensorView& tensor, const TensorView& result, bool may_broadcast) {
  require(tensor.device == result.device, "an activation's tensors must be on one device");
  require(tensor.dtype == result.dtype, "an activation's tensors must have one dtype");
  const auto fits = [=](int64_t size, int64_t full) {
    return size == full || (may_broadcast && size == 1);
  };
  if (!(may_broadcast ? tensor.ndim() <= result.ndim() : tensor.ndim() == result.ndim()) ||
      !std::equal(tensor.shape.rbegin(), tensor.shape.rend(), result.shape.rbegin(), fits)) {
    fail("a tensor of shape ", shape_text(tensor), " does not fit a result of shape ",
         shape_text(result));
  }
}

// The stride in bytes along the dimension that is `back` from the end.
int64_t stride_from_end(const TensorView& tensor, int back) {
  const int dim = tensor.ndim() - back;
  return dim < 0 || tensor.shape[dim] == 1 ? 0 : tensor.strides[dim] * tensor.itemsize;
}

bool continues(const Dimension& inner, const Dimension& outer, int operands) {
  for (int i = 0; i < operands; ++i) {
    if (outer.strides[i] != inner.strides[i] * inner.size) return false;
  }
  return true;
}

// As in torch, only the overlaps that are cheap to prove are refused: those of gapless tensors.
void require_no_overlap(const Layout& layout, int output) {
  if (layout.numel == 1) return;
  const auto dims = std::span(layout.dims).first(layout.ndim);
  const auto gapless_extent = [&](int operand) {
    int64_t extent = layout.itemsize;
    int64_t filled = layout.itemsize;
    for (const Dimension& dim : dims) {
      extent += (dim.size - 1) * dim.strides[operand];
      if (dim.strides[operand] != 0) filled *= dim.size;
    }
    return extent == filled ? extent : 0;
  };
  require<std::runtime_error>(
      std::ranges::none_of(dims, [&](const Dimension& dim) { return dim.strides[output] == 0; }),
      "cannot write to a tensor in which several elements share one memory location, such as an "
      "expanded one; clone it first");
  const int64_t written = gapless_extent(output);
  for (int input = layout.outputs; input < layout.operands && written != 0; ++input) {
    const int64_t read = gapless_extent(input);
    const auto distance = reinterpret_cast<intptr_t>(layout.data[input]) -
                          reinterpret_cast<intptr_t>(layout.data[output]);
    if (read == 0 || distance >= written || -distance >= read) continue;
    const auto in_step = [&](const Dimension& dim) {
      return dim.strides[input] == dim.strides[output];
    };
    require<std::runtime_error>(distance == 0 && std::ranges::all_of(dims, in_step),
                                "the output overlaps part of an input; clone the input first");
  }
}

}  // namespace

Layout::Layout(std::span<const TensorView> results, std::span<const TensorView> inputs)
    : outputs(static_cast<int>(results.size())),
      operands(outputs + static_cast<int>(inputs.size())),
      itemsize(results[0].itemsize),
      numel(results[0].numel()) {
  const auto operand = [&](int i) -> const TensorView& {
    return i < outputs ? results[i] : inputs[i - outputs];
  };
  const TensorView& first = results[0];
  for (int i = 0; i < operands; ++i) {
    data[i] = operand(i).as<char>();
    if (i > 0 && i < outputs && operand(i).itemsize == 0) continue;
    require_alike(operand(i), first, i >= outputs);
    require(data[i] != nullptr || numel == 0, "an activation got a tensor that has no storage");
  }
  if (numel == 0) return;

  for (int back = 1; back <= first.ndim(); ++back) {
    Dimension dim{first.shape[first.ndim() - back], {}};
    if (dim.size == 1) continue;
    for (int i = 0; i < operands; ++i) dim.strides[i] = stride_from_end(operand(i), back);
    int place = ndim++;
    for (; place > 0 && dims[place - 1].strides[0] > dim.strides[0]; --place)
      dims[place] = dims[place - 1];
    dims[place] = dim;
  }
  if (ndim == 0) {
    dims[ndim++] = {1, {itemsize}};
  }

  int kept = 0;
  for (int dim = 1; dim < ndim; ++dim) {
    if (continues(dims[kept], dims[dim], operands)) {
      dims[kept].size *= dims[dim].size;
    } else {
      dims[++kept] = dims[dim];
    }
  }
  ndim = kept + 1;
  for (int output = 0; output < outputs; ++output) {
    if (data[output] != nullptr) require_no_overlap(*this, output);
  }
}

bool Layout::is_dense(int operand) const {
  int64_t expected = itemsize;
  for (int dim = 0; dim < ndim; expected *= dims[dim++].size) {
    if (dims[dim].strides[operand] != expected) return false;
  }
  return true;
}

}  // namespace varlen::activation
