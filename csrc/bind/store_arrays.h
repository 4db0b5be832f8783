// NumPy vectors in and out, for the parts of the engine that must work without torch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <span>
#include <vector>

namespace varlen {

template <class T>
using InArray =
    nanobind::ndarray<const T, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;

template <class T>
using OutArray = nanobind::ndarray<nanobind::numpy, T, nanobind::ndim<1>>;

template <class T>
std::span<const T> span_of(const InArray<T>& array) {
  return {array.data(), array.size()};
}

// The array takes over the vector's memory.
template <class T>
OutArray<T> to_array(std::vector<T>&& values) {
  auto held = std::make_unique<std::vector<T>>(std::move(values));
  const nanobind::capsule owner(
      held.get(), [](void* vector) noexcept { delete static_cast<std::vector<T>*>(vector); });
  std::vector<T>& kept = *held.release();
  return OutArray<T>(kept.data(), {kept.size()}, owner);
}

template <class Body>
auto without_gil(const Body& body) {
  const nanobind::gil_scoped_release released;
  return body();
}

}  // namespace varlen
