#include "collate/truncation.h"

#include <algorithm>

namespace varlen {

void write_truncated(const Sample& sample, int64_t length, const SpecialTokens& special,
                     int64_t* ids, int64_t* types) {
  const auto marks = [&](int64_t position) -> int64_t {
    int64_t id = 0;
    sample.copy_ids(position, position + 1, &id);
    return special.contains(id) ? 1 : 0;
  };
  const bool is_pair =
      sample.cuts_mark == CutsMark::second_text && !sample.cuts.empty() && sample.cuts[0] > 1;
  const int64_t seam = is_pair ? std::min<int64_t>(sample.cuts[0], sample.length) : sample.length;
  const int64_t opening = marks(0);
  const int64_t first_closing = marks(seam - 1);
  const int64_t second_closing = seam < sample.length ? marks(sample.length - 1) : 0;

  int64_t written = 0;
  const auto write = [&](int64_t begin, int64_t count) {
    sample.copy_ids(begin, begin + count, ids + written);
    if (types != nullptr) sample.copy_token_types(begin, begin + count, types + written);
    written += count;
  };
  const int64_t room = length - opening - first_closing - second_closing;
  if (room < 0) return write(0, length);

  const int64_t first = seam - opening - first_closing;
  const int64_t second = sample.length - seam - second_closing;
  const int64_t shorter = std::min({first, second, room / 2});
  const int64_t first_kept = first <= second ? shorter : room - shorter;
  write(0, opening + first_kept);
  write(seam - first_closing, first_closing);
  write(seam, room - first_kept);
  write(sample.length - second_closing, second_closing);
}

}  // namespace varlen
