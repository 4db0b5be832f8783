#pragma once

#include <nanobind/nanobind.h>

#include <span>

namespace varlen {

// Whether varlen._dispatch.route says DIRECT, given that the tensors are real and have storage. It
// is the cheaper test for a caller that will find those two out anyway, when it takes views.
bool are_direct_if_viewable(std::span<PyObject* const> tensors);

}  // namespace varlen
