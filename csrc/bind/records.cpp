// Python objects with __slots__ (the tokens of varlen.instances), made from columns and turned
// back into columns. A corpus has millions, and the interpreter would spend longer on them than a
// tokenizer spends on their text.
#include <nanobind/ndarray.h>

#include <cstdint>
#include <span>

#include "base/error.h"
#include "bind/module.h"

namespace varlen {
namespace {

using namespace nb::literals;

using Codes = nb::ndarray<int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// The descriptor checks each record's class, and runs no Python code.
nb::object slot_of(nb::handle type, nb::handle name) {
  nb::object slot = nb::getattr(type, name);
  require(Py_IS_TYPE(slot.ptr(), &PyMemberDescr_Type), "a record's attribute must be a slot");
  return slot;
}

nb::object owned(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Two of these are equal only if either can stand for the other, unlike 1, 1.0 and True.
bool is_atom(nb::handle value) {
  return value.is_none() || PyUnicode_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr());
}

// `columns` maps each slot's name to a list with one value for each record, or to one value for
// all.
nb::list make_records(const nb::type_object& type, size_t count, const nb::dict& columns) {
  auto* const kind = reinterpret_cast<PyTypeObject*>(type.ptr());
  nb::list records;
  for (size_t row = 0; row < count; ++row) records.append(owned(kind->tp_alloc(kind, 0)));
  bool only_atoms = true;
  for (const auto [name, column] : columns) {
    const nb::object slot = slot_of(type, name);
    const bool varies = PyList_CheckExact(column.ptr());
    require(!varies || nb::len(column) == count, "a column must have one value for each record");
    const descrsetfunc set = Py_TYPE(slot.ptr())->tp_descr_set;
    for (Py_ssize_t row = 0; row < PyList_GET_SIZE(records.ptr()); ++row) {
      PyObject* const value = varies ? PyList_GET_ITEM(column.ptr(), row) : column.ptr();
      if (set(slot.ptr(), PyList_GET_ITEM(records.ptr(), row), value) != 0)
        throw nb::python_error();
      only_atoms = only_atoms && is_atom(value);
    }
  }
  // Such records are in no cycle. Left with the collector, they would set off one full collection
  // after another while a corpus loads.
  if (only_atoms && PyType_IS_GC(kind)) {
    for (const nb::handle record : records) PyObject_GC_UnTrack(record.ptr());
  }
  return records;
}

// Returns the distinct values of one slot, and writes each record's place among them to `out`.
nb::list encode_slot(const nb::type_object& type, const nb::str& name, const nb::tuple& records,
                     const Codes& out) {
  require(out.size() == records.size(), "there must be one code for each record");
  const std::span codes(out.data(), out.size());
  const nb::object slot = slot_of(type, name);
  const descrgetfunc get = Py_TYPE(slot.ptr())->tp_descr_get;
  nb::list values;
  const nb::dict places;
  nb::object previous;
  for (size_t row = 0; row < codes.size(); ++row) {
    nb::object value = owned(get(slot.ptr(), PyTuple_GET_ITEM(records.ptr(), row), nullptr));
    if (value.is(previous)) {
      codes[row] = codes[row - 1];
      continue;
    }
    const bool atom = is_atom(value);
    if (PyObject* const place = atom ? PyDict_GetItem(places.ptr(), value.ptr()) : nullptr) {
      codes[row] = static_cast<int32_t>(PyLong_AsLong(place));
    } else {
      codes[row] = static_cast<int32_t>(values.size());
      if (atom) places[value] = codes[row];
      values.append(value);
    }
    previous = std::move(value);
  }
  return values;
}

void bind(nb::module_& module) {
  module.def("make_records", make_records, "type"_a, "count"_a, "columns"_a);
  module.def("encode_slot", encode_slot, "type"_a, "name"_a, "records"_a, "out"_a.noconvert());
}

const Binder kBinder(bind);

}  // namespace
}  // namespace varlen
