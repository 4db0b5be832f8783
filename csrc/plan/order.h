// The third stage of a plan: the order of a window's batches.
#pragma once

#include <cstdint>
#include <vector>

#include "base/random.h"
#include "plan/pack.h"
#include "plan/piece.h"

namespace varlen {

// A random order in which each run of `group` batches has about one attention cost, and in which a
// mixture's shares stay even. Runs are counted from the epoch's start, `earlier` batches ago.
// A short batch stays last.
std::vector<int64_t> order_batches(const Batches& batches, const Batching& batching,
                                   int64_t sources, int64_t group, int64_t earlier, Random random);

}  // namespace varlen
