#include "collate/masking.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "base/error.h"
#include "collate/kernels.h"
#include "store/store.h"

namespace varlen {

SpecialTokens::SpecialTokens(std::span<const int64_t> ids) {
  for (int64_t id : ids) {
    require(id >= 0 && id <= std::numeric_limits<int32_t>::max(), "a special token has the id ",
            id);
    has_.resize(std::max<size_t>(has_.size(), id + 1));
    has_[id] = true;
  }
}

Masking::Masking(double probability, int64_t mask_id, int64_t vocab_size, SpecialTokens special)
    : mask_id_(mask_id), vocab_size_(vocab_size), special_(std::move(special)) {
  require(probability >= 0 && probability <= 1, "mlm_probability must be from 0 to 1, got ",
          probability);
  threshold_ = static_cast<uint64_t>(probability * 0x1p32);
  int64_t ordinary = 0;
  while (special_.contains(ordinary)) ++ordinary;
  require(ordinary < vocab_size, "masking needs a vocabulary with a token that is not special");
}

int64_t Masking::replacement(Random random, int64_t id) const {
  const int64_t tenth = random.below(0, 10);
  if (tenth != 9) return tenth == 8 ? id : mask_id_;
  for (uint64_t attempt = 1;; ++attempt) {
    const int64_t other = random.below(attempt, vocab_size_);
    if (!special_.contains(other)) return other;
  }
}

int64_t Masking::apply(Random random, int64_t count, int64_t* ids, int64_t* labels) const {
  const uint64_t key = random.bits(0);
  int64_t total = 0;
  for (int64_t first = 0; first < count; first += 64) {
    const int64_t size = std::min<int64_t>(64, count - first);
    uint64_t bits = with_cpu_level([&](auto level) {
      return choose_positions<level()>(key, static_cast<uint32_t>(first), threshold_);
    });
    std::array<int64_t, 64> chosen;
    int64_t found = 0;
    for (bits &= ~uint64_t{0} >> (64 - size); bits != 0; bits &= bits - 1) {
      const int64_t position = first + std::countr_zero(bits);
      chosen[found] = position;
      found += labels[position] != kNoLoss && !special_.contains(ids[position]) ? 1 : 0;
    }
    fill_value(labels + first, size, kNoLoss);
    for (int64_t position : std::span(chosen).first(found)) {
      labels[position] = ids[position];
      ids[position] = replacement(random.at(1 + position), ids[position]);
    }
    total += found;
  }
  return total;
}

}  // namespace varlen
