// Sends small tables to the GPU as kernel parameters. That needs no pinned memory, never waits for
// the stream, and is replayed rightly by a CUDA graph.
#pragma once

#include "base/device.h"
#include "ragged/lengths.h"

namespace varlen::ragged {

// Sends nothing and returns false if a copy from pinned memory would be quicker.
bool upload_by_launch(Integers values, int64_t* target, const Device& device);

}  // namespace varlen::ragged
