// The bytes of a shard. docs/store-format.md describes them, and they must stay readable forever.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "store/store.h"

namespace varlen {

static_assert(std::endian::native == std::endian::little);

// A shard begins with this, and every file of a store but the manifest ends with it.
inline constexpr std::array<char, 8> kStoreMagic = {'V', 'A', 'R', 'L', 'E', 'N', 'S', 'T'};
inline constexpr uint32_t kShardVersion = 1;

// What all samples of a shard share.
struct ShardKind {
  uint8_t id_bytes = 2;
  CutsMark cuts_mark = CutsMark::nothing;
  uint8_t given_labels = 0;
  uint8_t unused = 0;
};

struct ShardHeader {
  std::array<char, 8> magic = kStoreMagic;
  uint32_t version = kShardVersion;
  ShardKind kind;
  uint32_t samples = 0;
  uint32_t tokens = 0;
  uint32_t cuts = 0;
  uint32_t distinct_lengths = 0;
  std::array<uint64_t, 4> unused{};
};
static_assert(sizeof(ShardHeader) == 64);

// Where each section begins. Counts are 32-bit, so no header can make these overflow.
struct ShardLayout {
  explicit ShardLayout(const ShardHeader& header)
      : index_stride(header.kind.cuts_mark == CutsMark::nothing ? 1 : 2),
        given_labels(after(ids, header.tokens, header.kind.id_bytes)),
        index(after(given_labels, header.kind.given_labels != 0 ? header.tokens : 0, 4)),
        cuts(after(index, int64_t{header.samples} + 1, 4 * index_stride)),
        length_counts(after(cuts, header.cuts, 4)),
        trailer(after(length_counts, header.distinct_lengths, 8)),
        size(trailer + int64_t{sizeof(kStoreMagic)}) {}

  static int64_t after(int64_t start, int64_t count, int64_t bytes) {
    return (start + count * bytes + 7) / 8 * 8;
  }

  int64_t index_stride;  // A sample's first token and, where there are cuts, its first cut.
  int64_t ids = sizeof(ShardHeader);
  int64_t given_labels;
  int64_t index;
  int64_t cuts;
  int64_t length_counts;
  int64_t trailer;
  int64_t size;
};

}  // namespace varlen
