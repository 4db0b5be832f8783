#include "activation/activation.h"

#include "activation/drivers.h"
#include "activation/layout.h"

namespace varlen::activation {

void apply(const Op& op, std::span<const TensorView> outputs, std::span<const TensorView> inputs,
           const Tuning& tuning) {
  const auto count = static_cast<size_t>(op.inputs);
  require(count >= 1 && 2 * count + 1 <= kMaxOperands && inputs.size() == count + op.backward &&
              outputs.size() == (op.backward ? count : 1) && outputs[0].dtype == op.dtype,
          op.name, ": got the wrong number or type of tensors");
  require(tuning.block >= 0 && tuning.block <= kMaxBlock && tuning.block % 32 == 0, op.name,
          ": block must be a multiple of 32 up to ", kMaxBlock, ", got ", tuning.block);
  require(tuning.grain >= 0, op.name, ": grain must not be negative, got ", tuning.grain);
  const Layout layout(outputs, inputs);
  if (layout.numel == 0) return;
  with_device(
      outputs[0].device, [&] { apply_on_cpu(op, layout, tuning); },
      [&](const auto& device) { apply_on_cuda(op, layout, tuning, device); });
}

}  // namespace varlen::activation
