// What a plan is made of.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace varlen {

// Tokens [start, start + length) of a sample: all of it, unless it is overlong.
struct Piece {
  int64_t sample;
  int64_t start;
  int32_t length;
  uint16_t source;
  uint16_t repeat = 0;  // Which of the epoch's passes over the source drew it, modulo 2^16.
};

// Batch k is pieces[bounds[k] .. bounds[k + 1]).
struct Batches {
  std::vector<Piece> pieces;
  std::vector<int64_t> bounds{0};
  bool ends_short = false;  // The last batch is what was left over.

  int64_t size() const { return static_cast<int64_t>(bounds.size()) - 1; }

  std::span<const Piece> operator[](int64_t k) const {
    return {pieces.data() + bounds[k], pieces.data() + bounds[k + 1]};
  }
};

}  // namespace varlen
