// The checks behind varlen._dispatch.route. In Python they took half as long as a small torch op.
#include "bind/route.h"

#include <algorithm>

#include "bind/module.h"
#include "bind/tensor.h"

namespace varlen {
namespace {

// As in _dispatch.py. Each is right wherever an earlier one is.
enum Way : uint8_t { kDirect, kAutograd, kRegistered, kTransformed };

nb::handle kept(nb::object object) { return object.release(); }

// What we ask of torch: found once, under the GIL, and kept as long as the process lives.
struct Torch {
  nb::handle root = kept(nb::module_::import_("torch"));
  nb::handle core = kept(root.attr("_C"));
  nb::handle tensor = kept(root.attr("Tensor"));
  nb::handle parameter = kept(root.attr("nn").attr("Parameter"));
  nb::handle device = kept(root.attr("device"));
  nb::handle dispatch_modes = kept(core.attr("_len_torch_dispatch_stack"));
  nb::handle functorch_active = kept(core.attr("_are_functorch_transforms_active"));
  nb::handle jit_tracing = kept(core.attr("_is_tracing"));
  nb::handle grad_enabled = kept(root.attr("is_grad_enabled"));
  nb::handle is_neg = kept(tensor.attr("is_neg"));
  nb::handle is_conj = kept(tensor.attr("is_conj"));
  nb::handle is_meta = kept(tensor.attr("is_meta"));
  nb::handle requires_grad = kept(tensor.attr("requires_grad"));
  nb::handle forward_ad = kept(root.attr("autograd").attr("forward_ad").attr("__dict__"));
  nb::handle dual_level = PyUnicode_InternFromString("_current_level");
};

const Torch* torch = nullptr;

// Takes over a call's result.
bool holds(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  const bool truth = PyObject_IsTrue(result) == 1;
  Py_DECREF(result);
  return truth;
}

bool ask(nb::handle function) { return holds(PyObject_CallNoArgs(function.ptr())); }
bool ask(nb::handle method, PyObject* self) {
  return holds(PyObject_Vectorcall(method.ptr(), &self, 1, nullptr));
}
bool read(nb::handle property, PyObject* self) {
  return holds(Py_TYPE(property.ptr())->tp_descr_get(property.ptr(), self, nullptr));
}

bool is_plain_value(PyObject* item) {
  return item == Py_None || PyUnicode_Check(item) || PyLong_Check(item) || PyFloat_Check(item) ||
         torch->device.is(nb::handle(item).type());
}

bool is_plain_tensor(PyObject* item) {
  const nb::handle type = reinterpret_cast<PyObject*>(Py_TYPE(item));
  return type.is(torch->tensor) || type.is(torch->parameter);
}

bool wants_gradient(PyObject* tensor) {
  return read(torch->requires_grad, tensor) && ask(torch->grad_enabled);
}

// The core sees raw memory. Where that does not hold the values, torch must step in.
bool memory_holds_values(PyObject* tensor) {
  if (read(torch->is_meta, tensor)) return false;  // which elements_of is slow to find out
  const Elements elements = elements_of(tensor);
  return elements != Elements::absent && !ask(torch->is_neg, tensor) &&
         (elements == Elements::real || !ask(torch->is_conj, tensor));
}

Way way_for(PyObject* item, int depth) {
  if (is_plain_tensor(item)) {
    if (!memory_holds_values(item)) return kRegistered;
    return wants_gradient(item) ? kAutograd : kDirect;
  }
  if (is_plain_value(item)) return kDirect;
  if (depth < 2 && (PyTuple_Check(item) || PyList_Check(item))) {
    Way way = kDirect;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(item); ++i) {
      way = std::max(way, way_for(PySequence_Fast_GET_ITEM(item, i), depth + 1));
    }
    return way;
  }
  return nb::hasattr(nb::handle(item).type(), "__torch_function__") ? kRegistered : kDirect;
}

bool is_watched() { return ask(torch->dispatch_modes) || ask(torch->jit_tracing); }

// There any tensor may have a tangent, which the other ways would drop silently.
bool in_dual_level() {
  return nb::cast<int>(
             nb::handle(PyDict_GetItem(torch->forward_ad.ptr(), torch->dual_level.ptr()))) >= 0;
}

int route(nb::handle arguments) {
  if (torch == nullptr) torch = new Torch;
  if (ask(torch->functorch_active) || in_dual_level()) return kTransformed;
  return is_watched() ? kRegistered : way_for(arguments.ptr(), 0);
}

void bind(nb::module_& module) { module.def("route", route); }

const Binder kBinder(bind);

}  // namespace

// Meta tensors and those that torch.func wraps have no storage.
bool are_direct_if_viewable(std::span<PyObject* const> tensors) {
  if (torch == nullptr) torch = new Torch;
  for (PyObject* tensor : tensors) {
    if (!is_plain_tensor(tensor) || wants_gradient(tensor) || ask(torch->is_neg, tensor))
      return false;
  }
  return !is_watched() && !in_dual_level();
}

}  // namespace varlen
