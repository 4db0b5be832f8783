// Each file in this folder adds its part of varlen._core with `const Binder kBinder(bind);`.
#pragma once

#include <nanobind/nanobind.h>

namespace varlen {

namespace nb = nanobind;

struct Binder {
  using Bind = void (*)(nb::module_&);
  explicit Binder(Bind bind) noexcept;

  Bind bind;
  const Binder* next;
};

}  // namespace varlen
