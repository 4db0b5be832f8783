// Pairs of bfloat16. See simulator.h.
#pragma once

#include "cuda_runtime.h"

inline uint32_t __floats2bfloat162_rn(float x, float y) {
  const auto rounded = [](float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
  };
  return rounded(x) | rounded(y) << 16;
}
