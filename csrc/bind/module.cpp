#include "bind/module.h"

#include <system_error>
#include <utility>

namespace varlen {
namespace {

const Binder* first_binder = nullptr;

void translate_system_error(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const std::system_error& failure) {
    // With an errno first, Python picks the subclass: FileNotFoundError and so on.
    nb::object text = nb::steal(PyUnicode_DecodeFSDefault(failure.what()));
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(failure.code().value(), text).ptr());
  }
}

}  // namespace

Binder::Binder(Bind bind) noexcept : bind(bind), next(std::exchange(first_binder, this)) {}

}  // namespace varlen

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  module.doc() = "varlen's engine. Private: nothing here is kept from one release to the next.";
  // Daemon threads and module globals may rightly hold our objects when the interpreter exits.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(varlen::translate_system_error);
  for (const auto* binder = varlen::first_binder; binder != nullptr; binder = binder->next) {
    binder->bind(module);
  }
}
