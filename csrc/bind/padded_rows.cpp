// A column of varlen.instances: sequences that are given once, and padded for batch after batch.
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/error.h"
#include "bind/module.h"
#include "collate/kernels.h"
#include "collate/rows.h"
#include "store/widen.h"

namespace varlen {
namespace {

using namespace nb::literals;

using Input = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<nb::c_contig, nb::device::cpu>;
using Integers = nb::ndarray<const int64_t, nb::c_contig, nb::device::cpu>;

constexpr int64_t kCacheLine = 64;
constexpr int64_t kPrefetchBytes = 512;

std::span<const std::byte> bytes_of(const Input& array) {
  return {static_cast<const std::byte*>(array.data()), array.nbytes()};
}

class PaddedRows {
 public:
  // Sequence i is rows [bounds[i, 0], bounds[i, 1]) of `values`, so sequences may overlap. Batches
  // have the type of `fill`; where that is int64, the values may be uint16 or int32.
  PaddedRows(Input values, int64_t row_items, const Integers& bounds, Input fill)
      : values_(std::move(values)),
        fill_(std::move(fill)),
        bounds_(bounds.data(), bounds.data() + bounds.size()),
        row_items_(row_items) {
    if (values_.dtype() == fill_.dtype()) return;
    narrow_ = values_.dtype() == nb::dtype<uint16_t>() ? IdType::u16 : IdType::i32;
    require((narrow_ == IdType::u16 || values_.dtype() == nb::dtype<int32_t>()) &&
                fill_.dtype() == nb::dtype<int64_t>() && fill_.size() == 1 && row_items >= 0,
            "only uint16 and int32 can be widened, and only to int64");
  }

  [[nodiscard]] int64_t longest(const Integers& ids) const {
    int64_t most = 0;
    for (const int64_t at : places(ids)) most = std::max(most, bounds_[at + 1] - bounds_[at]);
    return most;
  }

  void write(const Integers& ids, int64_t width, const Output& out) const {
    const nb::gil_scoped_release unlocked;
    require(out.dtype() == fill_.dtype(), "the output must have the type of the fill");
    if (narrow_) {
      widen(*narrow_, places(ids), width, {static_cast<int64_t*>(out.data()), out.size()});
    } else {
      const int64_t row_bytes = row_items_ * static_cast<int64_t>(values_.itemsize());
      pad_rows({bytes_of(values_), bounds_, row_bytes}, places(ids), width, bytes_of(fill_),
               {static_cast<std::byte*>(out.data()), out.nbytes()});
    }
  }

 private:
  void widen(IdType type, std::span<const int64_t> rows, int64_t width,
             std::span<int64_t> out) const {
    require(width >= 0 && __int128_t{width} * row_items_ * rows.size() == std::ssize(out),
            "the output does not hold ", rows.size(), " sequences of ", width, " rows");
    const std::span<const std::byte> values = bytes_of(values_);
    const int64_t row_bytes = row_items_ * size_of(type);
    for (const int64_t at : rows) {
      const int64_t begin = bounds_[at];
      const int64_t end = bounds_[at + 1];
      require(0 <= begin && begin <= end && end - begin <= width &&
                  __int128_t{end} * row_bytes <= std::ssize(values),
              "rows ", begin, " to ", end, " lie outside the values, or exceed the padded length");
      // The sequences are far apart. Asked for together, they arrive together.
      const int64_t bytes = std::min((end - begin) * row_bytes, kPrefetchBytes);
      for (int64_t byte = 0; byte < bytes; byte += kCacheLine) {
        __builtin_prefetch(values.data() + begin * row_bytes + byte);
      }
    }
    const int64_t fill = *static_cast<const int64_t*>(fill_.data());
    int64_t* target = out.data();
    for (const int64_t at : rows) {
      const int64_t count = (bounds_[at + 1] - bounds_[at]) * row_items_;
      const std::byte* const first = values.data() + bounds_[at] * row_bytes;
      with_cpu_level([&](auto level) { widen_ids<level()>(first, type, count, target); });
      fill_value(target + count, width * row_items_ - count, fill);
      target += width * row_items_;
    }
  }

  // Where each sequence's pair of bounds starts.
  [[nodiscard]] std::vector<int64_t> places(const Integers& ids) const {
    std::vector<int64_t> result(ids.data(), ids.data() + ids.size());
    const int64_t count = std::ssize(bounds_) / 2;
    for (int64_t& id : result) {
      require<std::out_of_range>(0 <= id && id < count, "row ", id, " is not among the ", count);
      id *= 2;
    }
    return result;
  }

  Input values_;
  Input fill_;
  std::vector<int64_t> bounds_;
  int64_t row_items_;
  std::optional<IdType> narrow_;
};

void bind(nb::module_& module) {
  nb::class_<PaddedRows>(module, "PaddedRows")
      .def(nb::init<Input, int64_t, const Integers&, Input>(), "values"_a, "row_items"_a,
           "bounds"_a, "fill"_a)
      .def("longest", &PaddedRows::longest, "ids"_a)
      .def("write", &PaddedRows::write, "ids"_a, "width"_a, "out"_a.noconvert());
}

const Binder kBinder(bind);

}  // namespace
}  // namespace varlen
