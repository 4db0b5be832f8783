// What the CPU and CUDA halves of an activation offer each other.
#pragma once

#include "activation/activation.h"
#include "activation/layout.h"
#include "base/cpu_level.h"

namespace varlen::activation {

// A CPU kernel takes dense runs whose length is a multiple of this.
inline constexpr int64_t kRunMultiple = 32;

inline constexpr int kMaxBlock = 512;

// `data` holds the outputs, then the inputs. `context` is the op's Parameters, or its table.
using RunKernel = void (*)(const void* context, char* const* data, int64_t count);

struct Runner {
  RunKernel kernel;
  const void* context;
};

struct TableKernels {
  std::array<RunKernel, 2> fills = {};  // one for each number in an entry
  RunKernel look_up = nullptr;          // null where a table would not pay
  bool rounded = false;                 // whether the entries are 16-bit results, or float factors
};

template <CpuLevel>
RunKernel find_run_kernel(const Op& op);

template <CpuLevel>
TableKernels find_table_kernels(const Op& op);

void apply_on_cpu(const Op& op, const Layout& layout, const Tuning& tuning);
void apply_on_cuda(const Op& op, const Layout& layout, const Tuning& tuning, const Device& device);

}  // namespace varlen::activation
