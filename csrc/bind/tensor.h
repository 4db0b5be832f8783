// Lets bound functions take a torch.Tensor as a TensorView, through DLPack's C exchange API.
#pragma once

#include <nanobind/nanobind.h>

#include <utility>

#include "base/tensor.h"

namespace varlen {

// Throws unless `tensor` is a dense CPU or CUDA tensor whose elements are in memory.
TensorView view_of(nanobind::handle tensor);

enum class Elements : uint8_t { real, complex, absent };

// Of a torch.Tensor. They are absent where view_of would not find them in memory.
Elements elements_of(nanobind::handle tensor);

// As view_of, but a failure is `false` and leaves no Python error set.
bool try_view_of(nanobind::handle tensor, TensorView& view) noexcept;

// A tensor that is returned to Python: any object, but named in the type stub.
struct TensorObject : nanobind::object {
  static constexpr auto Name = nanobind::detail::const_name("torch.Tensor");
  TensorObject(nanobind::object tensor) : object(std::move(tensor)) {}
};

}  // namespace varlen

template <>
struct nanobind::detail::type_caster<varlen::TensorView> {
  NB_TYPE_CASTER(varlen::TensorView, const_name("torch.Tensor"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return varlen::try_view_of(source, value);
  }
};
