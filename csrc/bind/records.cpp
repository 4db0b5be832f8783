// Python objects with __slots__ (the tokens of varlen.instances), made from columns and turned
// back into columns. A corpus has millions, and the interpreter would spend longer on them than a
// tokenizer spends on their text.
#include <nanobind/ndarray.h>
#include <structmember.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "bind/module.h"

namespace varlen {
namespace {

using namespace nb::literals;

using Codes = nb::ndarray<int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Where a record of this class keeps the attribute.
class Slot {
 public:
  Slot(const nb::type_object& type, nb::handle name)
      : kind_(reinterpret_cast<PyTypeObject*>(type.ptr())) {
    const nb::object slot = nb::getattr(type, name);
    require(Py_IS_TYPE(slot.ptr(), &PyMemberDescr_Type) && PyDescr_TYPE(slot.ptr()) == kind_,
            "a record's attribute must be a slot of its own class");
    const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(slot.ptr())->d_member;
    require(member.type == T_OBJECT_EX, "a record's slot must hold an object");
    offset_ = member.offset;
  }

  // Null while the attribute is unset.
  PyObject*& of(PyObject* record) const {
    require(Py_IS_TYPE(record, kind_), "all records must be of one class");
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(record) + offset_);
  }

 private:
  PyTypeObject* kind_;
  Py_ssize_t offset_ = 0;
};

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
    const Slot slot(type, name);
    const bool varies = PyList_CheckExact(column.ptr());
    require(!varies || nb::len(column) == count, "a column must have one value for each record");
    for (Py_ssize_t row = 0; row < PyList_GET_SIZE(records.ptr()); ++row) {
      PyObject* const value = varies ? PyList_GET_ITEM(column.ptr(), row) : column.ptr();
      slot.of(PyList_GET_ITEM(records.ptr(), row)) = Py_NewRef(value);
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

// Copies ints from 0 to 2^31 - 1, and None as -1. It gives up at anything else.
bool copy_integers(std::span<PyObject* const> column, std::span<int32_t> out) {
  for (size_t row = 0; row < column.size(); ++row) {
    int64_t value = -1;
    if (column[row] != Py_None) {
      if (!PyLong_CheckExact(column[row])) return false;
      int overflow = 0;  // which gives -1
      value = PyLong_AsLongAndOverflow(column[row], &overflow);
      if (value < 0 || value > INT32_MAX) return false;
    }
    out[row] = static_cast<int32_t>(value);
  }
  return true;
}

// Returns the distinct values of one slot, and if there are several, writes each record's place
// among them to `out`. Returns None if `copy_integers` could write the values themselves.
nb::object encode_slot(const nb::type_object& type, const nb::str& name, const nb::tuple& records,
                       const Codes& out) {
  require(out.size() == records.size(), "there must be one code for each record");
  const std::span codes(out.data(), out.size());
  const Slot slot(type, name);
  // Made first, since a new container can set off a collection, and the column is only borrowed.
  nb::list values;
  const nb::dict places;
  std::vector<PyObject*> column(codes.size());
  for (size_t row = 0; row < column.size(); ++row) {
    column[row] = slot.of(PyTuple_GET_ITEM(records.ptr(), row));
    require(column[row] != nullptr, "a record lacks an attribute");
  }
  if (std::ranges::all_of(column, [&](const PyObject* value) { return value == column[0]; })) {
    if (!column.empty()) values.append(nb::handle(column[0]));
    return values;
  }
  if (copy_integers(column, codes)) return nb::none();
  for (size_t row = 0; row < column.size(); ++row) {
    const nb::handle value = column[row];
    const bool atom = is_atom(value);
    if (PyObject* const place = atom ? PyDict_GetItem(places.ptr(), value.ptr()) : nullptr) {
      codes[row] = static_cast<int32_t>(PyLong_AsLong(place));
    } else {
      codes[row] = static_cast<int32_t>(values.size());
      if (atom) places[value] = codes[row];
      values.append(value);
    }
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
