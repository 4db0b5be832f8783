#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace varlen {

// Catted sequences of any type: sequence i is rows [offsets[i], offsets[i + 1]) of `values`.
struct CattedRows {
  std::span<const std::byte> values;
  std::span<const int64_t> offsets;
  int64_t row_bytes;
};

// Writes the sequences `ids`, each padded to `width` rows with copies of the element `fill`.
void pad_rows(const CattedRows& rows, std::span<const int64_t> ids, int64_t width,
              std::span<const std::byte> fill, std::span<std::byte> out);

}  // namespace varlen
