// Turns a layout into launches of the elementwise kernel.
#include <algorithm>

#include "activation/cuda_kernel.cuh"
#include "activation/forms.h"

namespace varlen::activation {
namespace {

constexpr int kDefaultBlock = 128;
constexpr int64_t kMaxPacks = (int64_t{1} << 31) - 1;

template <class T, class Pass>
struct Launch {
  static constexpr int kPacks = Pass::kIn == 1 && sizeof(T) < 8 ? 2 : 1;

  static void run(const CudaScope& scope, const Grid& grid, const Parameters& parameters,
                  uint32_t block) {
    scope.launch(elementwise<T, Pass, kPacks>, ceil_div(grid.packs, block * kPacks), block, 0, grid,
                 Pass(parameters));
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

// Halves the outermost dimension until the parts fit a grid.
template <class Body>
void for_each_grid(const Layout& layout, const Body& body) {
  const int64_t row = layout.dims[0].size;
  if (layout.ndim <= kMaxGridDimensions &&
      layout.numel / row * ceil_div(row, pack_count(layout)) <= kMaxPacks) {
    return body(grid_of(layout));
  }
  const Dimension& outer = layout.dims[layout.ndim - 1];
  const int64_t half =
      outer.size / 2 - (layout.ndim == 1 ? outer.size / 2 % pack_count(layout) : 0);
  for (const auto [begin, size] :
       {std::pair{int64_t{0}, half}, std::pair{half, outer.size - half}}) {
    Layout part = layout;
    part.numel = layout.numel / outer.size * size;
    part.dims[part.ndim - 1].size = size;
    if (size == 1) --part.ndim;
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
