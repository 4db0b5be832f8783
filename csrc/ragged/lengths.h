// Checks on lengths, and the small tables made from them. All of it runs on the host.
//
// A *rank* is a sequence's place once the batch is sorted by falling length, so a packed batch's
// `unsorted_indices` are its ranks. An empty list of ranks means that the batch is in that order.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace varlen::ragged {

using Integers = std::span<const int64_t>;

struct Extent {
  int64_t total = 0;
  int64_t longest = 0;
};

// Throws on a negative length, or a sum that overflows.
Extent measure(Integers sizes);

void require_rows(int64_t total, int64_t rows);
void require_fit(Integers sizes, int64_t padded_length);
void require_offsets(Integers offsets, int64_t rows);

// `name` is what the user calls the indices.
void require_permutation(Integers indices, int64_t count, const char* name);

// Writes sizes.size() + 1 running sums, from 0.
void write_offsets(Integers sizes, int64_t* offsets);

// Writes, for each step below the longest length, how many sequences reach it.
void write_batch_sizes(Integers sizes, std::span<int64_t> batch_sizes);

// The number of sequences of a packed batch. Throws unless `batch_sizes` describe `rows` rows.
int64_t count_packed(Integers batch_sizes, std::optional<int64_t> rows);

// The inverse of write_batch_sizes, for batch sizes and ranks that have been checked.
void write_packed_sizes(Integers batch_sizes, Integers ranks, std::span<int64_t> sizes);

// Cuts a mask of sizes.size() rows, read as one line, into runs: off, on, off, ..., off.
// Also counts what is on in each row.
std::vector<int64_t> mask_runs(const uint8_t* mask, int64_t width, std::span<int64_t> sizes);

}  // namespace varlen::ragged
