#include "segments/chunks.h"

#include <algorithm>

#include "base/error.h"

namespace varlen {

std::vector<Chunk> chunks_of(const Segments& segments, int64_t most_rows, int64_t whole_rows) {
  require(most_rows > 0, "a chunk needs rows");
  std::vector<Chunk> chunks;
  std::vector<int64_t> last_of;  // for each segment
  last_of.reserve(segments.all().size());
  std::vector<bool> has_child(segments.all().size());
  for (const Segments::Segment& each : segments.all()) {
    if (each.parent >= 0 && each.length > 0) has_child[each.parent] = true;
  }
  for (const Segments::Segment& each : segments.all()) {
    const bool whole = each.parent < 0 && !has_child[last_of.size()] && each.length <= whole_rows;
    const int64_t rows = whole ? each.length : most_rows;
    int64_t before = each.parent < 0 ? -1 : last_of[each.parent];
    for (int64_t done = 0; done < each.length; done += rows) {
      const int64_t depth = before < 0 ? 0 : chunks[before].depth + 1;
      chunks.push_back({each.begin + done, std::min(rows, each.length - done), before, depth});
      before = std::ssize(chunks) - 1;
    }
    last_of.push_back(before);
  }
  return chunks;
}

}  // namespace varlen
