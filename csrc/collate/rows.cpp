#include "collate/rows.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "base/error.h"

namespace varlen {

void pad_rows(const CattedRows& rows, std::span<const int64_t> ids, int64_t width,
              std::span<const std::byte> fill, std::span<std::byte> out) {
  require(!fill.empty() && rows.row_bytes >= 0 && rows.row_bytes % std::ssize(fill) == 0,
          "a row must be a whole number of elements");
  require(width >= 0 && __int128_t{width} * rows.row_bytes * ids.size() == std::ssize(out),
          "the output does not hold ", ids.size(), " sequences of ", width, " rows");
  if (ids.empty()) return;
  const int64_t padded_bytes = width * rows.row_bytes;

  std::vector<std::byte> padding(fill.begin(), fill.end());
  while (std::ssize(padding) < std::min<int64_t>(padded_bytes, 4096)) {
    padding.resize(2 * padding.size());
    std::copy_n(padding.begin(), padding.size() / 2, padding.end() - std::ssize(padding) / 2);
  }

  std::byte* at = out.data();
  for (int64_t id : ids) {
    require<std::out_of_range>(id >= 0 && id < std::ssize(rows.offsets) - 1, "sequence ", id,
                               " is not among the ", std::ssize(rows.offsets) - 1);
    const int64_t begin = rows.offsets[id];
    const int64_t end = rows.offsets[id + 1];
    require(
        0 <= begin && begin <= end && __int128_t{end} * rows.row_bytes <= std::ssize(rows.values),
        "sequence ", id, " lies at rows ", begin, " to ", end, ", outside the values");
    require(end - begin <= width, "sequence ", id, " has length ", end - begin,
            ", but the padded length is ", width);
    const std::byte* const row_end = at + padded_bytes;
    at = std::copy_n(rows.values.data() + begin * rows.row_bytes, (end - begin) * rows.row_bytes,
                     at);
    while (at < row_end) {
      at = std::copy_n(padding.data(), std::min(row_end - at, std::ssize(padding)), at);
    }
  }
}

}  // namespace varlen
