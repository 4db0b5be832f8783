// Rotary position embedding: entry i of a head turns with entry i + D / 2.
#pragma once

#include "base/cpu_level.h"
#include "base/tensor.h"
#include "model/mixed_types.h"

namespace varlen {

// x and y are [T, heads, D]. cos and sin are [T, D], and only their first halves are read. The
// inverse, which is also the backward, turns the other way.
void rotate(const TensorView& x, const TensorView& cos, const TensorView& sin, bool inverse,
            const TensorView& y);

struct Rotary {
  DType dtype, angle_dtype;
  int64_t tokens, heads, half;
  float direction;
  const void* x;
  const void* cos;
  const void* sin;
  void* y;

  // Calls body with the types of x and of cos.
  template <class Body>
  void with_types(Body&& body) const {
    with_single_or_narrower(dtype, [&]<class T>(std::type_identity<T> type) {
      with_same_or_single<T>(dtype, angle_dtype, [&](auto angle_type) { body(type, angle_type); });
    });
  }
};

template <CpuLevel>
void run_on_cpu(const Rotary& job);
void run_on_cuda(const Rotary& job, const Device& device);

}  // namespace varlen
