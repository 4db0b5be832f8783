#pragma once

#include "base/dtype.h"

namespace varlen {

template <class Body>
void with_single_or_narrower(DType dtype, Body&& body) {
  require(dtype != DType::f64, "the dtype must be float16, bfloat16 or float32");
  with_float_type(dtype, [&]<class T>(std::type_identity<T> type) {
    if constexpr (!std::is_same_v<T, double>) body(type);
  });
}

// Under autocast, a layer's other tensors are either of its result's type T, or float.
template <class T, class Body>
void with_same_or_single(DType same, DType dtype, Body&& body) {
  if (dtype == same) return body(std::type_identity<T>{});
  require(dtype == DType::f32, "a tensor must be float32 or have the result's dtype");
  body(std::type_identity<float>{});
}

}  // namespace varlen
