#pragma once

#include <cstdint>

#include "collate/masking.h"
#include "store/store.h"

namespace varlen {

// Writes `length` tokens of a longer text or pair, as Hugging Face's tokenizers truncate: each text
// keeps its closing special token, and the longer of a pair gives way first. `types` may be null.
void write_truncated(const Sample& sample, int64_t length, const SpecialTokens& special,
                     int64_t* ids, int64_t* types);

}  // namespace varlen
