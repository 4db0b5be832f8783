// The chunks of a scan, tree by tree, and where each keeps the state that it leaves.
#pragma once

#include <cstdint>
#include <vector>

#include "segments/segments.h"

namespace varlen::scan {

struct Step {
  int64_t begin;  // its first row
  int64_t count;
  int64_t before = -1;  // the step that it continues
  // Of the state that it leaves, if a step continues it. The last such step frees the slot.
  int64_t slot = -1;
  int64_t last_follower = -1;
  int64_t rows_before = 0;  // in the tree's earlier steps
};

struct Tree {
  std::vector<Step> steps;
  int64_t rows = 0;
  int64_t longest_step = 0;
  int64_t slots = 0;
};

// The largest first. The sizes are those of `chunks_of`.
std::vector<Tree> trees_of(const Segments& segments, int64_t chunk_rows, int64_t whole_rows = 0);

}  // namespace varlen::scan
