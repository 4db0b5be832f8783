// The row-moving kernel. Work is split by the target's rows, whatever sequences they belong to.
#pragma once

#include "base/cpu_level.h"
#include "base/device.h"
#include "ragged/lengths.h"
#include "ragged/row_map.h"

namespace varlen::ragged {

template <CpuLevel>
void move_rows_cpu(const RowMap& map);

// A table of up to this many entries travels inside the launch, among the kernel's parameters.
inline constexpr int64_t kInlineEntries = 448;

// The table is `inline_table`, from the host, unless map.table points to one on the device.
void move_rows_cuda(const RowMap& map, Integers inline_table, const Device& device);

}  // namespace varlen::ragged
