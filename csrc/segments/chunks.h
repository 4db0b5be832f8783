// Segments cut into chunks, for ops that carry a state along each path.
#pragma once

#include "segments/segments.h"

namespace varlen {

struct Chunk {
  int64_t begin;  // its first row
  int64_t count;
  int64_t before;  // the chunk that it continues, which is an earlier one, or -1
  int64_t depth;   // how many chunks its path has before it
};

// In the order of their rows, each with 1 to `most_rows` rows of one segment. But a segment of
// up to `whole_rows` is one chunk, if it has neither a parent nor a child.
std::vector<Chunk> chunks_of(const Segments& segments, int64_t most_rows, int64_t whole_rows = 0);

}  // namespace varlen
