// Turns a layout into launches of the elementwise kernels.
#include <algorithm>
#include <optional>

#include "activation/cuda_kernel.cuh"
#include "activation/forms.h"

namespace varlen::activation {
namespace {

constexpr int kDefaultBlock = 128;
constexpr int64_t kMaxPacks = (int64_t{1} << 31) - 1;

// From here on, a last pack that is not whole is worth a launch of its own.
constexpr int64_t kSplitTailFrom = 1 << 22;

// The same packs as Rows, if they are that simple.
std::optional<Rows> rows_of(const Grid& grid, int operands) {
  if (grid.ndim > 2 || grid.rest != 0) return std::nullopt;
  Rows rows{.packs = grid.packs, .row = Divisor::of(grid.whole_packs)};
  for (int i = 0; i < operands; ++i) {
    if (grid.data[i] == nullptr) continue;
    const int64_t stride = grid.strides[1][i] / kPackBytes;
    const int64_t extent = (grid.packs / grid.whole_packs - 1) * stride + grid.whole_packs;
    if ((grid.vectors >> i & 1) == 0 || stride < 0 || extent > UINT32_MAX) return std::nullopt;
    rows.gaps[i] = static_cast<uint32_t>(stride - grid.whole_packs);
    rows.data[i] = reinterpret_cast<uint4*>(grid.data[i]);
  }
  return rows;
}

template <class T, class Pass>
struct Launch {
  static void run(const CudaScope& scope, const Grid& grid, const Parameters& parameters,
                  uint32_t block) {
    const Pass pass(parameters);
    if constexpr (sizeof(T) < 8) {
      constexpr int kPacks = Pass::kIn <= 2 ? 2 : 1;
      if (const auto rows = rows_of(grid, Pass::kOut + Pass::kIn)) {
        return scope.launch(elementwise_rows<T, Pass, kPacks>, ceil_div(grid.packs, block * kPacks),
                            block, 0, *rows, pass);
      }
    }
    scope.launch(elementwise<T, Pass>, ceil_div(grid.packs, block), block, 0, grid, pass);
  }
};

int64_t pack_count(const Layout& layout) { return kPackBytes / layout.itemsize; }

Grid grid_of(const Layout& layout) {
  const int64_t row = layout.dims[0].size;
  Grid grid{.packs = static_cast<uint32_t>(ceil_div(row, pack_count(layout))),
            .whole_packs = static_cast<uint32_t>(row / pack_count(layout)),
            .rest = static_cast<int>(row % pack_count(layout)),
            .ndim = layout.ndim};
  for (int dim = 1; dim < layout.ndim; ++dim) {
    grid.spans[dim] = Divisor::of(grid.packs);
    grid.packs *= layout.dims[dim].size;
  }
  for (int i = 0; i < layout.operands; ++i) {
    grid.data[i] = layout.data[i];
    grid.steps[i] = layout.dims[0].strides[i];
    grid.strides[0][i] = grid.steps[i] * pack_count(layout);
    auto address_bits = reinterpret_cast<uintptr_t>(layout.data[i]);
    for (int dim = 1; dim < layout.ndim; ++dim) {
      grid.strides[dim][i] = layout.dims[dim].strides[i];
      address_bits |= grid.strides[dim][i];
    }
    if (grid.steps[i] == layout.itemsize && address_bits % kPackBytes == 0) grid.vectors |= 1U << i;
  }
  return grid;
}

// Cuts the outermost dimension in two until the parts fit a grid.
template <class Body>
void for_each_grid(const Layout& layout, const Body& body) {
  const int64_t row = layout.dims[0].size;
  const int64_t rest = row % pack_count(layout);
  const bool splits_tail = layout.ndim == 1 && rest != 0 && row >= kSplitTailFrom;
  if (!splits_tail && layout.ndim <= kMaxGridDimensions &&
      layout.numel / row * ceil_div(row, pack_count(layout)) <= kMaxPacks) {
    return body(grid_of(layout));
  }
  const Dimension& outer = layout.dims[layout.ndim - 1];
  int64_t cut = splits_tail ? row : outer.size / 2;
  if (layout.ndim == 1) cut -= cut % pack_count(layout);
  for (const auto& [begin, size] : {std::pair{int64_t{0}, cut}, std::pair{cut, outer.size - cut}}) {
    Layout part = layout;
    part.numel = layout.numel / outer.size * size;
    part.dims[part.ndim - 1].size = size;
    if (size == 1 && part.ndim > 1) --part.ndim;
    for (int i = 0; i < part.operands; ++i) part.data[i] += begin * outer.strides[i];
    for_each_grid(part, body);
  }
}

}  // namespace

void apply_on_cuda(const Op& op, const Layout& layout, const Tuning& tuning, const Device& device) {
  const auto launch = find_kernel<Launch>(op);
  const CudaScope scope(device);
  const auto block = static_cast<uint32_t>(tuning.block > 0 ? tuning.block : kDefaultBlock);
  for_each_grid(layout, [&](const Grid& grid) { launch(scope, grid, op.parameters, block); });
}

}  // namespace varlen::activation
