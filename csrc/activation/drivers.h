// What the CPU and CUDA halves of an activation offer each other.
#pragma once

#include "activation/activation.h"
#include "activation/layout.h"
#include "base/cpu_level.h"

namespace varlen::activation {

// A CPU kernel takes dense runs whose length is a multiple of this.
inline constexpr int64_t kRunMultiple = 32;

inline constexpr int kMaxBlock = 512;

// `data` holds the outputs, then the inputs.
using RunKernel = void (*)(const Parameters& parameters, char* const* data, int64_t count);

template <CpuLevel>
RunKernel find_run_kernel(const Op& op);

void apply_on_cpu(const Op& op, const Layout& layout, const Tuning& tuning);
void apply_on_cuda(const Op& op, const Layout& layout, const Tuning& tuning, const Device& device);

}  // namespace varlen::activation
