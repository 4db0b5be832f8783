#pragma once

#include <cstdint>
#include <span>

#include "base/device.h"
#include "base/dtype.h"

namespace varlen {

// A tensor that somebody else owns, valid for the length of the call that received it.
struct TensorView {
  void* data = nullptr;
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;  // in elements
  int64_t itemsize = 0;
  DType dtype = DType::other;
  Device device;

  int ndim() const { return static_cast<int>(shape.size()); }

  int64_t numel() const {
    int64_t count = 1;
    for (int64_t size : shape) count *= size;
    return count;
  }

  // Whether the dimensions from `first` on are one dense, row-major block.
  bool is_contiguous(int first = 0) const {
    int64_t expected = 1;
    for (int dim = ndim() - 1; dim >= first; --dim) {
      if (shape[dim] != 1 && strides[dim] != expected) return numel() == 0;
      expected *= shape[dim];
    }
    return true;
  }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace varlen
