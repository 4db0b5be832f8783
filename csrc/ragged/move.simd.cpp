#include "ragged/move.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/parallel.h"
#include "ragged/copy_short.h"
#include "ragged/streaming.h"

namespace varlen::ragged {
namespace {

constexpr int64_t kVectorBytes = kCpuLevel == CpuLevel::avx512 ? 64
                                 : kCpuLevel == CpuLevel::avx2 ? 32
                                                               : 16;
using Bytes [[gnu::vector_size(kVectorBytes)]] = char;

constexpr int64_t kLineBytes = 64;
constexpr int64_t kAheadBytes = 2048;
constexpr int64_t kGrainBytes = 64 << 10;

// Where narrow rows change between time-major and batch-major, they move in tiles, so that a cache
// line of the source is used up while it is at hand.
constexpr int64_t kNarrowBytes = 32;
constexpr int64_t kTileGroups = 16;
constexpr int64_t kTileRows = 128;

VARLEN_INLINE void copy_vector(char* to, const char* from) {
  Bytes bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

// With a kStep of 0, repeats the line at `from`. The hardware's prefetcher cannot foresee a jump to
// another row, so `next`, the source after this one, is fetched at the pace of the copy.
template <int64_t kStep>
VARLEN_INLINE void write_bytes(char* __restrict to, const char* __restrict from, int64_t bytes,
                               const char* next, bool streams) {
  if (bytes < kLineBytes) {
    if (kStep != 0) __builtin_prefetch(next);
    return copy_short<kLineBytes / 2>(to, from, bytes);
  }
  if (bytes > 2 * kAheadBytes) next = from + kAheadBytes;
  if (streams) {
    for (int64_t at = 0; at < bytes; at += kLineBytes) {
      if (kStep != 0) __builtin_prefetch(next + at);
      for (int64_t k = 0; k < kLineBytes; k += kVectorBytes) {
        stream<kVectorBytes>(to + at + k, from + at * kStep + k);
      }
    }
    return;
  }
  const auto copy_line = [&](int64_t at) __attribute__((always_inline)) {
    if (kStep != 0) __builtin_prefetch(next + at);
    __builtin_prefetch(to + at + kAheadBytes);  // A store has to fetch its line first.
    for (int64_t k = 0; k < kLineBytes; k += kVectorBytes) {
      copy_vector(to + at + k, from + at * kStep + k);
    }
  };
  const int64_t last = bytes - kLineBytes;
  for (int64_t at = 0; at < last; at += kLineBytes) copy_line(at);
  copy_line(last);
}

// kRowBytes is the size of a row, or 0 for any.
template <int64_t kRowBytes>
class Mover {
 public:
  explicit Mover(const RowMap& map)
      : map_(map), streams_(is_worth_streaming(map.target, map.rows, map.row_bytes)) {
    for (int64_t at = 0; at < kLineBytes; at += sizeof map.fill) {
      std::memcpy(fill_ + at, map.fill, sizeof map.fill);
    }
  }

  void move(int64_t begin, int64_t end) const {
    const int64_t first_group = map_.group_of(begin, 0, map_.groups - 1);
    const int64_t end_group = map_.group_of(end - 1, first_group, map_.groups - 1) + 1;
    const bool strided =
        map_.time_major || map_.steps != RowMap::kAbsent || map_.token_stride > kNarrowBytes;
    const int64_t tile_rows = strided && row_bytes() <= kNarrowBytes ? kTileRows : map_.rows;
    for (int64_t tile = first_group; tile < end_group; tile += kTileGroups) {
      const int64_t tile_end = std::min(tile + kTileGroups, end_group);
      bool more = true;
      for (int64_t place = 0; more; place += tile_rows) {
        more = false;
        for (int64_t group = tile; group < tile_end; ++group) {
          const int64_t start = map_.first_row_of(group);
          const int64_t size = std::min(map_.first_row_of(group + 1), end) - start;
          const int64_t low = std::max(place, begin - start);
          const int64_t high = std::min(place + tile_rows, size);
          if (low < high) move_group(map_.target + start * row_bytes(), group, low, high);
          more |= high < size;
        }
      }
    }
    if (streams_) finish_streaming();
  }

 private:
  int64_t row_bytes() const { return kRowBytes != 0 ? kRowBytes : map_.row_bytes; }

  VARLEN_INLINE void copy_bytes(char* to, const char* from, int64_t bytes, const char* next) const {
    write_bytes<1>(to, from, bytes, next, kRowBytes == 0 && streams_);
  }

  VARLEN_INLINE void copy_row(char* to, const char* from, int64_t bytes, const char* next) const {
    if constexpr (kRowBytes != 0) {
      std::memcpy(to, from, kRowBytes);
    } else {
      copy_bytes(to, from, bytes, next);
    }
  }

  // Any multiple of an element's size is a right place for the pattern to begin.
  VARLEN_INLINE void fill(char* to, int64_t bytes) const {
    write_bytes<0>(to, fill_, bytes, fill_, kRowBytes == 0 && streams_);
  }

  // Places [low, high) of the group whose first row is at `to`.
  VARLEN_INLINE void move_group(char* to, int64_t group, int64_t low, int64_t high) const {
    if (map_.time_major || map_.spacing != 1) return move_each(to, group, low, high);
    const int64_t bytes = row_bytes();
    const int64_t lead = map_.at(map_.lead, group);
    const int64_t count = map_.count == RowMap::kAbsent ? high : map_.at(map_.count, group);
    const int64_t copy_low = std::clamp(lead, low, high);
    const int64_t copy_high = std::clamp(lead + count, low, high);
    if (low < copy_low) fill(to + low * bytes, (copy_low - low) * bytes);
    if (copy_low < copy_high) {
      const char* from = map_.sequence_address(group);
      const int64_t token = map_.at(map_.first, group) + (copy_low - lead) * map_.step;
      const int64_t rows = copy_high - copy_low;
      const int64_t unwrapped = map_.wraps ? std::clamp<int64_t>(count - token, 0, rows) : rows;
      copy_run(to + copy_low * bytes, from, token, unwrapped);
      if (unwrapped < rows) {
        copy_run(to + (copy_low + unwrapped) * bytes, from, token + unwrapped - count,
                 rows - unwrapped);
      }
    }
    if (copy_high < high) fill(to + copy_high * bytes, (high - copy_high) * bytes);
  }

  void copy_run(char* __restrict to, const char* from, int64_t token, int64_t rows) const {
    const int64_t bytes = row_bytes();
    const int64_t step = map_.step;
    const int64_t stride = map_.token_stride;
    if (map_.steps != RowMap::kAbsent) {
      const int64_t* steps = map_.table + map_.steps;
      for (int64_t u = 0; u < rows; ++u) {
        const char* next = from + steps[token + std::min(u + 1, rows - 1) * step] * stride;
        copy_row(to + u * bytes, from + steps[token + u * step] * stride, bytes, next);
      }
      return;
    }
    from += token * stride;
    const int64_t jump = rows > 1 ? step * stride : bytes;
    if (jump == bytes) return copy_bytes(to, from, rows * bytes, from + rows * bytes);
    // With a constant jump the compiler moves narrow rows a vector at a time.
    const auto copy_by = [&](int64_t by) __attribute__((always_inline)) {
      for (int64_t u = 0; u < rows; ++u) {
        copy_row(to + u * bytes, from + u * by, bytes, from + (u + 1) * by);
      }
    };
    if (kRowBytes != 0 && jump == 0) return copy_by(0);
    if (kRowBytes != 0 && jump == -kRowBytes) return copy_by(-kRowBytes);
    copy_by(jump);
  }

  void move_each(char* to, int64_t group, int64_t low, int64_t high) const {
    // A copy that no store can alias, so that it stays in registers.
    RowMap map = map_;
    const int64_t bytes = row_bytes();
    const auto move = [&]() __attribute__((always_inline)) {
      const auto source = [&](int64_t place) __attribute__((always_inline)) {
        return map.time_major ? map.source_of(place, group) : map.source_of(group, place);
      };
      if constexpr (kRowBytes != 0) {
        for (int64_t place = low; place < high; ++place) {
          const char* from = source(place);
          copy_row(to + place * bytes, from != nullptr ? from : fill_, bytes, nullptr);
        }
      } else {
        const char* next = source(low);
        for (int64_t place = low; place < high; ++place) {
          const char* from = std::exchange(next, place + 1 < high ? source(place + 1) : nullptr);
          if (from != nullptr) {
            copy_bytes(to + place * bytes, from, bytes, next != nullptr ? next : from);
          } else {
            fill(to + place * bytes, bytes);
          }
        }
      }
    };
    // Narrow rows are bound by the arithmetic, so a plain conversion gets a loop of its own.
    if (kRowBytes != 0 && map.time_major && map.spacing == 1 && map.step == 1 && !map.wraps &&
        map.first == RowMap::kAbsent && map.lead == RowMap::kAbsent) {
      return move();
    }
    move();
  }

  RowMap map_;
  bool streams_;
  char fill_[kLineBytes];
};

template <int64_t kRowBytes>
void move_all(const RowMap& map) {
  parallel_for(map.rows, ceil_div(kGrainBytes, map.row_bytes),
               [&](int64_t begin, int64_t end) { Mover<kRowBytes>(map).move(begin, end); });
}

}  // namespace

template <>
void move_rows_cpu<kCpuLevel>(const RowMap& map) {
  switch (map.row_bytes) {
    case 1:
      return move_all<1>(map);
    case 2:
      return move_all<2>(map);
    case 4:
      return move_all<4>(map);
    case 8:
      return move_all<8>(map);
    default:
      return move_all<0>(map);
  }
}

}  // namespace varlen::ragged
