// Collation's vector loops.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cpu_level.h"

namespace varlen {

// out[i] = first + i * step.
template <CpuLevel>
void write_ramp(int64_t* out, int64_t count, int64_t first, int64_t step);

// Where one piece goes, in the three tensors that most batches have.
struct TokenOutputs {
  int64_t* ids;
  int64_t* labels;
  int64_t* ramp;
  bool counts;  // Whether `ramp` is positions, 0, 1, 2, ..., and not a mask of ones.
};

// ids[i] = labels[i] = stored[i], for u16 or i32 of any alignment, and the ramp, in one pass.
template <CpuLevel>
void write_tokens(const std::byte* stored, bool wide, int64_t count, const TokenOutputs& out);

// Bit i is set, with probability threshold / 2^32, by a hash of the key and position first + i.
template <CpuLevel>
uint64_t choose_positions(uint64_t key, uint32_t first, uint64_t threshold);

// write_ramp, at the level in use.
void fill_ramp(int64_t* out, int64_t count, int64_t first, int64_t step);

inline void fill_value(int64_t* out, int64_t count, int64_t value) {
  if (count > 0) fill_ramp(out, count, value, 0);
}

}  // namespace varlen
