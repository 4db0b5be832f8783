// A 16-bit input has only 65,536 values, so a result can be looked up faster than computed. Tables
// are filled by the formulas themselves: using one never changes a result.
#pragma once

#include <optional>

#include "activation/drivers.h"

namespace varlen::activation {

// The run kernel that does `op` by table, with that table; nothing if the op has no such form.
// The table is good until this thread's next call.
std::optional<Runner> table_runner(const Op& op);

}  // namespace varlen::activation
