// What the row-moving kernel is told: for each row of a dense target, where it comes from.
//
// The target's rows fall into *groups*: its sequences, or its time steps if it is time-major. So a
// row is a group and a place in it, which are a sequence `j` and a token `t` one way round or the
// other. What differs from sequence to sequence stands in the columns of one table of int64, and a
// column that would say nothing is left out, since a GPU must be sent the table.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "ragged/search.h"

namespace varlen::ragged {

struct RowMap {
  // Where a column begins in the table.
  using Column = int64_t;
  static constexpr Column kAbsent = -1;

  const int64_t* table = nullptr;

  char* target = nullptr;
  int64_t rows = 0;
  int64_t row_bytes = 0;
  int64_t groups = 0;
  Column bounds = kAbsent;  // each group's first row, then `rows`; absent if all have group_rows
  int64_t group_rows = 0;
  bool time_major = false;

  // Target token `lead[j] + u * spacing`, for u in [0, count[j]), is source token
  // `first[j] + u * step`, less count[j] if it `wraps` past that. Other target tokens are `fill`.
  Column lead = kAbsent;
  Column count = kAbsent;  // absent if nothing is filled and nothing wraps
  Column first = kAbsent;
  int64_t spacing = 1;
  int64_t step = 1;
  bool wraps = false;
  alignas(16) char fill[16] = {};  // one element, repeated

  // Source token `s` of sequence `j` is at the address
  // `origin + j * sequence_stride + base[j] + (steps[s] or s) * token_stride`.
  int64_t origin = 0;
  int64_t sequence_stride = 0;
  int64_t token_stride = 0;
  Column base = kAbsent;
  Column steps = kAbsent;
  int64_t address_bits = 0;  // the OR of the source's addresses and strides: their alignment

  VARLEN_INLINE int64_t at(Column column, int64_t index) const {
    return column == kAbsent ? 0 : table[column + index];
  }

  VARLEN_INLINE int64_t first_row_of(int64_t group) const {
    return bounds == kAbsent ? group * group_rows : table[bounds + group];
  }

  // The group that holds a row, given that it is one of [low, high].
  VARLEN_INLINE int64_t group_of(int64_t row, int64_t low, int64_t high) const {
    return bounds == kAbsent ? row / group_rows : last_at_most(table + bounds, row, low, high);
  }

  VARLEN_INLINE const char* sequence_address(int64_t j) const {
    return reinterpret_cast<const char*>(origin + j * sequence_stride + at(base, j));
  }

  VARLEN_INLINE int64_t token_offset(int64_t s) const {
    return (steps == kAbsent ? s : table[steps + s]) * token_stride;
  }

  // Null where the target is filled.
  VARLEN_INLINE const char* source_of(int64_t j, int64_t t) const {
    int64_t u = t - at(lead, j);
    if (spacing != 1) {
      if (u % spacing != 0) return nullptr;
      u /= spacing;
    }
    const int64_t tokens = at(count, j);
    // Masks, since a branch on the length of one sequence after another is a coin toss.
    const int64_t real =
        -int64_t{count == kAbsent || static_cast<uint64_t>(u) < static_cast<uint64_t>(tokens)};
    const int64_t s = (at(first, j) + (u & real) * step) & real;
    const char* source = sequence_address(j) + token_offset(wraps && s >= tokens ? s - tokens : s);
    return reinterpret_cast<const char*>(reinterpret_cast<int64_t>(source) & real);
  }
};

}  // namespace varlen::ragged
