#include "ragged/lengths.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace varlen::ragged {

Extent measure(Integers sizes) {
  Extent extent;
  for (int64_t i = 0; i < std::ssize(sizes); ++i) {
    if (sizes[i] < 0) fail("token_sizes[", +i, "] is ", sizes[i], ", but a length is at least 0");
    if (__builtin_add_overflow(extent.total, sizes[i], &extent.total)) {
      fail("the sum of token_sizes overflows at token_sizes[", +i, "], which is ", sizes[i]);
    }
    extent.longest = std::max(extent.longest, sizes[i]);
  }
  return extent;
}

void require_rows(int64_t total, int64_t rows) {
  require(total == rows, "token_sizes sum to ", total, ", but the data has ", rows, " rows");
}

void require_fit(Integers sizes, int64_t padded_length) {
  const auto found = std::ranges::find_if(sizes, [&](int64_t n) { return n > padded_length; });
  if (found != sizes.end()) {
    fail("token_sizes[", found - sizes.begin(), "] is ", *found, ", but the padded length is ",
         padded_length);
  }
}

void require_offsets(Integers offsets, int64_t rows) {
  require(!offsets.empty() && offsets[0] == 0 && std::ranges::is_sorted(offsets),
          "offsets must begin at 0 and never fall");
  require_rows(offsets.back(), rows);
}

void require_permutation(Integers indices, int64_t count, const char* name) {
  require(std::ssize(indices) == count, name, " has ", indices.size(), " entries, but there are ",
          count, " sequences");
  std::vector<uint8_t> seen(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = indices[i];
    const bool inside = index >= 0 && index < count;
    if (!inside || seen[index] != 0) {
      fail(name, " must be a permutation of 0 to ", count - 1, ", but ", name, "[", +i, "] is ",
           index, inside ? " again" : "");
    }
    seen[index] = 1;
  }
}

void write_offsets(Integers sizes, int64_t* offsets) {
  int64_t sum = 0;
  for (const int64_t size : sizes) {
    *offsets++ = sum;
    sum += size;
  }
  *offsets = sum;
}

void write_batch_sizes(Integers sizes, std::span<int64_t> batch_sizes) {
  std::ranges::fill(batch_sizes, 0);
  for (int64_t i = 0; i < std::ssize(sizes); ++i) {
    if (sizes[i] == 0) fail("sequence ", +i, " is empty, and a packed batch cannot hold that");
    ++batch_sizes[sizes[i] - 1];
  }
  int64_t reaching = 0;
  for (int64_t step = std::ssize(batch_sizes) - 1; step >= 0; --step) {
    batch_sizes[step] = reaching += batch_sizes[step];
  }
}

int64_t count_packed(Integers batch_sizes, std::optional<int64_t> rows) {
  int64_t total = 0;
  for (int64_t step = 0; step < std::ssize(batch_sizes); ++step) {
    const int64_t size = batch_sizes[step];
    if (step > 0 && size > batch_sizes[step - 1]) {
      fail("batch_sizes must never rise, but batch_sizes[", +step, "] is ", size, " after ",
           batch_sizes[step - 1]);
    }
    if (size < 1 || __builtin_add_overflow(total, size, &total)) {
      fail("batch_sizes[", +step, "] is ", size, ", which cannot be the size of a batch");
    }
  }
  if (rows)
    require(total == *rows, "batch_sizes sum to ", total, ", but the data has ", *rows, " rows");
  return batch_sizes.empty() ? 0 : batch_sizes[0];
}

void write_packed_sizes(Integers batch_sizes, Integers ranks, std::span<int64_t> sizes) {
  std::vector<int64_t> sorted(sizes.size());
  int64_t length = std::ssize(batch_sizes);
  for (int64_t rank = 0; rank < std::ssize(sorted); ++rank) {
    while (batch_sizes[length - 1] <= rank) --length;
    sorted[rank] = length;
  }
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = sorted[ranks.empty() ? i : ranks[i]];
}

std::vector<int64_t> mask_runs(const uint8_t* mask, int64_t width, std::span<int64_t> sizes) {
  std::vector<int64_t> runs = {0};
  for (int64_t& size : sizes) {
    size = 0;
    for (const uint8_t* const end = mask + width; mask < end;) {
      const bool on = *mask != 0;
      const auto* change = static_cast<const uint8_t*>(std::memchr(mask, on ? 0 : 1, end - mask));
      const int64_t length = (change == nullptr ? end : change) - mask;
      if (on) {
        runs.insert(runs.end(), {length, 0});
        size += length;
      } else {
        runs.back() += length;
      }
      mask += length;
    }
  }
  return runs;
}

}  // namespace varlen::ragged
