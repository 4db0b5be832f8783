// Pads sequences straight from Python's lists, with no array for each in between.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/error.h"
#include "bind/module.h"
#include "bind/store_arrays.h"
#include "collate/kernels.h"

namespace varlen {
namespace {

using namespace nb::literals;
using Padded = nb::ndarray<int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// Integers of any type, and whole floats, which is how some tokenizers give masks.
std::optional<int64_t> unusual_integer(const nb::object& item) {
  if (PyIndex_Check(item.ptr()) != 0) {
    const int64_t value = PyLong_AsLongLong(item.ptr());
    if (PyErr_Occurred() == nullptr) return value;
    PyErr_Clear();
  }
  const double value = PyFloat_AsDouble(item.ptr());
  if (PyErr_Occurred() == nullptr && value == std::trunc(value) && std::abs(value) <= 0x1p53) {
    return static_cast<int64_t>(value);
  }
  PyErr_Clear();
  return std::nullopt;
}

// Returns how many it wrote: fewer than `count` if it met something that is no integer.
int64_t read_list(PyObject* list, int64_t count, int64_t* out) {
  // An item's __index__ may run any code, so the size is read anew each time.
  for (int64_t i = 0; i < count; ++i) {
    if (i >= PySequence_Fast_GET_SIZE(list)) return i;
    PyObject* item = PySequence_Fast_GET_ITEM(list, i);
    int unusual = PyLong_CheckExact(item) != 0 ? 0 : 1;
    if (unusual == 0) out[i] = PyLong_AsLongLongAndOverflow(item, &unusual);
    if (unusual == 0) continue;
    const std::optional<int64_t> value = unusual_integer(nb::borrow(item));
    if (!value) return i;
    out[i] = *value;
  }
  return count;
}

// Each sequence is a list, a tuple or an int64 vector, and is cut or padded to the width of `out`.
// Returns the sequence and position of the first item that is no integer, if there is one.
std::optional<std::pair<int64_t, int64_t>> pad_sequences(const nb::tuple& sequences, int64_t fill,
                                                         const Padded& out) {
  require(out.shape(0) == sequences.size(), "the output needs a row for each sequence");
  const auto width = static_cast<int64_t>(out.shape(1));
  for (int64_t k = 0; k < std::ssize(sequences); ++k) {
    const nb::handle sequence = sequences[k];
    int64_t* row = out.data() + k * width;
    int64_t length = 0;
    if (nb::isinstance<nb::list>(sequence) || nb::isinstance<nb::tuple>(sequence)) {
      length = std::min<int64_t>(PySequence_Fast_GET_SIZE(sequence.ptr()), width);
      const int64_t read = read_list(sequence.ptr(), length, row);
      if (read < length) return std::pair(k, read);
    } else {
      const auto values = nb::cast<InArray<int64_t>>(sequence);
      length = std::min(static_cast<int64_t>(values.size()), width);
      std::copy_n(values.data(), length, row);
    }
    fill_value(row + length, width - length, fill);
  }
  return std::nullopt;
}

void write_mask(const InArray<int64_t>& lengths, const Padded& out) {
  require(out.shape(0) == lengths.size(), "the output needs a row for each sequence");
  const auto width = static_cast<int64_t>(out.shape(1));
  int64_t* row = out.data();
  for (int64_t length : span_of(lengths)) {
    length = std::clamp<int64_t>(length, 0, width);
    fill_value(row, length, 1);
    fill_value(row + length, width - length, 0);
    row += width;
  }
}

void bind(nb::module_& module) {
  module.def("pad_sequences", pad_sequences, "sequences"_a, "fill"_a, "out"_a.noconvert());
  module.def("write_mask", write_mask, "lengths"_a, "out"_a.noconvert());
}

const Binder kBinder(bind);

}  // namespace
}  // namespace varlen
