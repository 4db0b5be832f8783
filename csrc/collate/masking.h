// BERT's masking: a chosen token becomes the mask (80%), a random token (10%) or stays (10%).
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/random.h"

namespace varlen {

class SpecialTokens {
 public:
  SpecialTokens() = default;
  explicit SpecialTokens(std::span<const int64_t> ids);

  bool contains(int64_t id) const { return static_cast<uint64_t>(id) < has_.size() && has_[id]; }

 private:
  std::vector<bool> has_;
};

class Masking {
 public:
  Masking(double probability, int64_t mask_id, int64_t vocab_size, SpecialTokens special);

  // On entry, labels are kNoLoss where a token may not be chosen. On return, they are the original
  // ids of the chosen tokens, and kNoLoss elsewhere. A special token is never chosen or put in.
  // Returns how many were chosen. The choice depends only on `random` and the position.
  int64_t apply(Random random, int64_t count, int64_t* ids, int64_t* labels) const;

 private:
  int64_t replacement(Random random, int64_t id) const;

  uint64_t threshold_;
  int64_t mask_id_;
  int64_t vocab_size_;
  SpecialTokens special_;
};

}  // namespace varlen
