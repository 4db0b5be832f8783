#pragma once

#include <cstdint>
#include <type_traits>

#include "base/error.h"

namespace varlen {

// The element types that we compute on. Any other can still be moved, by its size.
enum class DType : uint8_t { f16, bf16, f32, f64, i32, i64, other };

// The 16-bit floats are storage only: arithmetic on them is done in float.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Calls body(std::type_identity<T>{}) with the C++ type of a floating-point dtype.
template <class Body>
decltype(auto) with_float_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::f16:
      return body(std::type_identity<Half>{});
    case DType::bf16:
      return body(std::type_identity<BFloat16>{});
    case DType::f32:
      return body(std::type_identity<float>{});
    case DType::f64:
      return body(std::type_identity<double>{});
    default:
      fail("the dtype must be float16, bfloat16, float32 or float64");
  }
}

}  // namespace varlen
