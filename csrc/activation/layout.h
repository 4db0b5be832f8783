// How an op walks over its operands.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/tensor.h"

namespace varlen::activation {

// A clamp's backward pass: three gradients out; x, two bounds and a gradient in.
inline constexpr int kMaxOperands = 7;

struct Dimension {
  int64_t size;
  std::array<int64_t, kMaxOperands> strides;  // in bytes; 0 where an input is broadcast
};

// The operands, outputs first, under one shape with as few dimensions as their strides allow.
// Dimension 0 is the one along which the first output is densest: a row.
struct Layout {
  // Sizes of 1 are dropped, and an int64 count of elements has room for no more others.
  static constexpr int kMaxDimensions = 63;

  // Throws unless the operands fit together, as `apply` describes.
  Layout(std::span<const TensorView> outputs, std::span<const TensorView> inputs);

  // Whether an operand's elements lie one after another, in the order of the walk.
  bool is_dense(int operand) const;

  int outputs;
  int operands;
  int ndim = 0;
  int64_t itemsize;
  int64_t numel;
  std::array<char*, kMaxOperands> data;  // null for an output that is not wanted
  std::array<Dimension, kMaxDimensions> dims;
};

}  // namespace varlen::activation
