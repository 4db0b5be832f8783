#include "store/widen.h"

#include <cstring>

namespace varlen {
namespace {

// At -O3 this becomes the level's widening moves.
template <class Id>
void widen(const std::byte* __restrict ids, int64_t count, int64_t* __restrict out) {
  for (int64_t i = 0; i < count; ++i) {
    Id id;
    std::memcpy(&id, ids + i * sizeof(Id), sizeof(Id));
    out[i] = id;  // NOLINT(bugprone-signed-char-misuse)
  }
}

}  // namespace

template <>
void widen_ids<kCpuLevel>(const std::byte* ids, IdType type, int64_t count, int64_t* out) {
  switch (type) {
    case IdType::u8:
      return widen<uint8_t>(ids, count, out);
    case IdType::i8:
      return widen<int8_t>(ids, count, out);
    case IdType::u16:
      return widen<uint16_t>(ids, count, out);
    case IdType::i16:
      return widen<int16_t>(ids, count, out);
    case IdType::i32:
      return widen<int32_t>(ids, count, out);
    case IdType::i64:
      return widen<int64_t>(ids, count, out);
  }
}

}  // namespace varlen
