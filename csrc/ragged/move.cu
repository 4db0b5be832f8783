#include <algorithm>
#include <cstring>

#include "base/cuda.cuh"
#include "ragged/move.h"

namespace varlen::ragged {
namespace {

constexpr int kThreads = 256;

// The loads that a thread has in flight.
template <class Word>
constexpr int kWordsEach = sizeof(Word) == 16 ? 4 : 8;

struct Parameters {
  RowMap map;
  int64_t row_words;
  int64_t words;
  // Within a tile, __umulhi(n, reciprocal) is n / row_words.
  uint32_t reciprocal;
  int64_t table[kInlineEntries];
};

// A block writes one tile of consecutive words of the target. First its threads find the source
// of each row in the tile, then they copy.
template <class Word>
__global__ void __launch_bounds__(kThreads) move_tile(const __grid_constant__ Parameters in) {
  constexpr int kTile = kThreads * kWordsEach<Word>;
  __shared__ const Word* sources[kTile];
  __shared__ int64_t group_range[2];

  RowMap map = in.map;
  if (map.table == nullptr) map.table = in.table;
  const int64_t begin = int64_t{blockIdx.x} * kTile;
  const int words = static_cast<int>(min(in.words - begin, int64_t{kTile}));
  const int64_t first_row = begin / in.row_words;
  const int64_t skipped = begin - first_row * in.row_words;
  const auto row_of = [&](int word) -> int {
    if (in.row_words >= kTile) return skipped + word >= in.row_words;
    return in.row_words == 1 ? word : __umulhi(skipped + word, in.reciprocal);
  };
  const int rows = row_of(words - 1) + 1;

  int64_t low = 0;
  int64_t high = map.groups - 1;
  if (rows > kThreads && map.bounds != RowMap::kAbsent) {
    if (threadIdx.x < 2) {
      group_range[threadIdx.x] = map.group_of(first_row + threadIdx.x * (rows - 1), low, high);
    }
    __syncthreads();
    low = group_range[0];
    high = group_range[1];
  }
#pragma unroll 1
  for (int r = threadIdx.x; r < rows; r += kThreads) {
    low = map.group_of(first_row + r, low, high);
    const int64_t place = first_row + r - map.first_row_of(low);
    sources[r] = reinterpret_cast<const Word*>(
        map.source_of(map.time_major ? place : low, map.time_major ? low : place));
  }
  __syncthreads();

  Word values[kWordsEach<Word>];
#pragma unroll
  for (int k = 0; k < kWordsEach<Word>; ++k) {
    const int word = k * kThreads + threadIdx.x;
    values[k] = *reinterpret_cast<const Word*>(in.map.fill);
    if (word < words) {
      const int r = row_of(word);
      if (sources[r] != nullptr)
        values[k] = __ldg(sources[r] + (skipped + word - r * in.row_words));
    }
  }
  Word* target = reinterpret_cast<Word*>(map.target) + begin;
#pragma unroll
  for (int k = 0; k < kWordsEach<Word>; ++k) {
    const int word = k * kThreads + threadIdx.x;
    if (word < words) target[word] = values[k];
  }
}

template <class Word>
void launch(Parameters& in, const Device& device) {
  in.row_words = in.map.row_bytes / sizeof(Word);
  in.words = in.map.rows * in.row_words;
  in.reciprocal = static_cast<uint32_t>((int64_t{1} << 32) / in.row_words + 1);
  const auto tiles =
      static_cast<unsigned>(ceil_div<int64_t>(in.words, kThreads * kWordsEach<Word>));
  CudaScope(device).launch(move_tile<Word>, tiles, kThreads, 0, in);
}

}  // namespace

void move_rows_cuda(const RowMap& map, Integers inline_table, const Device& device) {
  Parameters in;
  in.map = map;
  std::copy(inline_table.begin(), inline_table.end(), in.table);
  // A word narrower than an element would cut the fill pattern, but tensors are aligned to theirs.
  const int64_t bits = map.address_bits | map.row_bytes | reinterpret_cast<int64_t>(map.target);
  if (bits % 16 == 0) return launch<uint4>(in, device);
  if (bits % 8 == 0) return launch<uint2>(in, device);
  if (bits % 4 == 0) return launch<uint32_t>(in, device);
  if (bits % 2 == 0) return launch<uint16_t>(in, device);
  launch<uint8_t>(in, device);
}

}  // namespace varlen::ragged
