// A column of varlen.instances: sequences that are given once, and padded for batch after batch.
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/error.h"
#include "bind/module.h"
#include "collate/rows.h"

namespace varlen {
namespace {

using namespace nb::literals;

using Input = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<nb::c_contig, nb::device::cpu>;
using Integers = nb::ndarray<const int64_t, nb::c_contig, nb::device::cpu>;

std::span<const std::byte> bytes_of(const Input& array) {
  return {static_cast<const std::byte*>(array.data()), array.nbytes()};
}

class PaddedRows {
 public:
  // Sequence i is rows [bounds[i, 0], bounds[i, 1]) of `values`, so sequences may overlap.
  PaddedRows(Input values, int64_t row_bytes, const Integers& bounds, Input fill)
      : values_(std::move(values)),
        fill_(std::move(fill)),
        bounds_(bounds.data(), bounds.data() + bounds.size()),
        row_bytes_(row_bytes) {}

  [[nodiscard]] int64_t longest(const Integers& ids) const {
    int64_t most = 0;
    for (const int64_t at : places(ids)) most = std::max(most, bounds_[at + 1] - bounds_[at]);
    return most;
  }

  void write(const Integers& ids, int64_t width, const Output& out) const {
    const nb::gil_scoped_release unlocked;
    pad_rows({bytes_of(values_), bounds_, row_bytes_}, places(ids), width, bytes_of(fill_),
             {static_cast<std::byte*>(out.data()), out.nbytes()});
  }

 private:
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
  int64_t row_bytes_;
};

void bind(nb::module_& module) {
  nb::class_<PaddedRows>(module, "PaddedRows")
      .def(nb::init<Input, int64_t, const Integers&, Input>(), "values"_a, "row_bytes"_a,
           "bounds"_a, "fill"_a)
      .def("longest", &PaddedRows::longest, "ids"_a)
      .def("write", &PaddedRows::write, "ids"_a, "width"_a, "out"_a.noconvert());
}

const Binder kBinder(bind);

}  // namespace
}  // namespace varlen
