// Asynchronous copies into shared memory, as one group. See simulator.h.
#pragma once

#include "simulator.h"

inline void __pipeline_memcpy_async(void* target, const void* source, size_t bytes) {
  varlen::simulator::start_copy(target, source, bytes);
}

inline void __pipeline_commit() {}

inline void __pipeline_wait_prior(size_t groups_left) {
  if (groups_left == 0) varlen::simulator::finish_copies();
}
