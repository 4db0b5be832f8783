#pragma once

#include <nanobind/nanobind.h>

namespace varlen {

// Whether varlen._dispatch.route says DIRECT, given that `tensor` is real and has storage. It is
// the cheaper test for a caller that will find those two out anyway, when it takes a view.
bool is_direct_if_viewable(nanobind::handle tensor);

}  // namespace varlen
