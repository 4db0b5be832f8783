// Writes one shard, in memory that does not grow with it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "store/format.h"

namespace varlen {

// Catted samples. Sample i has ids[offsets[i] .. offsets[i + 1]), and its cuts likewise.
struct CattedSamples {
  std::span<const int32_t> ids;
  std::span<const int64_t> offsets;
  std::span<const uint32_t> cuts{};
  std::span<const int64_t> cut_offsets{};   // Empty for CutsMark::nothing.
  std::span<const int32_t> given_labels{};  // As long as ids, where the shard has them.
};

class ShardWriter {
 public:
  ShardWriter(const std::string& path, ShardKind kind);
  ~ShardWriter();

  // Throws, and writes nothing, if the samples are malformed or do not fit this kind of shard.
  void append(const CattedSamples& samples);

  // Until this returns, the file is not a shard. It is not yet synced to the disk.
  void finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace varlen
