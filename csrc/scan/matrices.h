// The small matrices of one chunk, in working memory. Their rows are padded to whole panels.
#pragma once

#include "base/row_sweep.h"
#include "base/scratch.h"
#include "base/tensor.h"
#include "product/registers.h"
#include "scan/trees.h"

namespace varlen::scan {
inline namespace VARLEN_LANES {

template <class S>
constexpr int64_t padded(int64_t width) {
  return round_up(width, kPanel<S>);
}

template <class S>
Rows<S> take_matrix(Scratch& scratch, int64_t rows, int64_t width) {
  // One more cache line, since rows a power of two apart would crowd into a few cache sets.
  const int64_t stride = padded<S>(width) + 64 / static_cast<int64_t>(sizeof(S));
  return {scratch.take<S>(padded<S>(rows) * stride), stride};
}

template <class S>
Rows<S> from_row(Rows<S> matrix, int64_t row) {
  return {matrix(row), matrix.stride};
}

template <class S>
Left<S> as_is(Rows<S> matrix) {
  return {matrix.first, matrix.stride, 1};
}

template <class S>
Left<S> turned(Rows<S> matrix) {
  return {matrix.first, 1, matrix.stride};
}

// With the last of `count` rows first.
template <class S>
Rows<S> flipped(Rows<S> matrix, int64_t count) {
  return {matrix(count - 1), -matrix.stride};
}

// The transpose of a lower triangle is a lower triangle again, once its rows and columns are
// flipped.
template <class S>
Left<S> turned_and_flipped(Rows<S> square, int64_t count) {
  return {square(count - 1, count - 1), -1, -square.stride};
}

// Calls body(row, column) for each vector of a matrix.
template <class S, class Body>
VARLEN_INLINE void each_vector(int64_t rows, int64_t width, Body body) {
  width = padded<S>(width);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < width; column += kLanes<S>) body(row, column);
  }
}

// `value` where the lanes from `column` on lie before `end`, and 0 elsewhere.
template <Lane V>
VARLEN_INLINE V only_before(int64_t end, int64_t column, V value) {
  V places;
  for (int lane = 0; lane < kWidth<V>; ++lane) places[lane] = lane;
  return select(places < static_cast<Scalar<V>>(end - column), value, V{});
}

// Writes value(row, column) to a lower triangle, and the zeros above it that a product reads.
template <class S, class Value>
VARLEN_INLINE void fill_triangle(int64_t count, bool with_diagonal, Rows<S> result, Value value) {
  for (int64_t row = 0; row < count; ++row) {
    const int64_t end = row + (with_diagonal ? 1 : 0);
    const int64_t zeros_end = std::min(count, row + kRegisterRows);
    int64_t at = 0;
    for (; at + kLanes<S> <= row; at += kLanes<S>) store(result(row, at), value(row, at));
    store(result(row, at), only_before(end, at, value(row, at)));
    for (at += kLanes<S>; at < zeros_end; at += kLanes<S>) store(result(row, at), Lanes<S>{});
  }
}

template <class S>
S dot(const S* left, const S* right, int64_t width) {
  Lanes<S> sum{};
  each_vector<S>(1, width,
                 [&](int64_t, int64_t at) { sum = fma(load(left + at), load(right + at), sum); });
  return lane_sum(sum);
}

// Row i of `result` becomes factors[i] times that of `source`.
template <class S>
void scale_rows(int64_t rows, int64_t width, const S* factors, Rows<S> source, Rows<S> result) {
  each_vector<S>(rows, width, [=](int64_t i, int64_t at) {
    store(result(i, at), load(source(i, at)) * factors[i]);
  });
}

template <class S>
[[gnu::noinline]] void turn(int64_t rows, int64_t width, Rows<S> source, Rows<S> result) {
  const auto words = words_of<S, Sum::along_rows>(source, rows, padded<S>(width));
  transpose_words(words, padded<S>(rows), padded<S>(width), result);
}

template <class S>
[[gnu::noinline]] void product(int64_t rows, int64_t columns, int64_t depth, const Left<S>& left,
                               Rows<S> right, Rows<S> result, Into into) {
  Lookahead nothing;
  multiply<S>(rows, columns, depth, left, right, result, into, nothing);
}

// `left` is a lower triangle of `count` rows, with zeros above it.
template <class S>
void triangle_product(int64_t count, int64_t columns, const Left<S>& left, Rows<S> right,
                      Rows<S> result, Into into) {
  for (int64_t top = 0; top < count; top += kRegisterRows) {
    const int64_t rows = std::min<int64_t>(kRegisterRows, count - top);
    product(rows, columns, top + rows, left.from_row(top), right, from_row(result, top), into);
  }
}

enum class Triangle : uint8_t { lower, upper };

// Adds the product of `left` and a triangle of `count` rows, with zeros in its other half.
template <class S>
void add_product_by(Triangle triangle, int64_t rows, int64_t count, Rows<S> left, Rows<S> right,
                    Rows<S> result) {
  for (int64_t at = 0; at < count; at += kPanel<S>) {
    const int64_t begin = triangle == Triangle::lower ? at : 0;
    const int64_t end = triangle == Triangle::lower ? count : std::min(count, at + kPanel<S>);
    product(rows, kPanel<S>, end - begin, Left<S>{left(0, begin), left.stride, 1},
            {right(begin, at), right.stride}, {result(0, at), result.stride}, Into::add);
  }
}

// The lower triangle of a square product. What lies above it may be left as it was.
template <class S>
void product_triangle(int64_t count, int64_t depth, const Left<S>& left, Rows<S> right,
                      Rows<S> result) {
  for (int64_t top = 0; top < count; top += kRegisterRows) {
    const int64_t rows = std::min<int64_t>(kRegisterRows, count - top);
    product(rows, top + rows, depth, left.from_row(top), right, from_row(result, top),
            Into::replace);
  }
}

// Forward substitution: z[i] += Σ weights(i, j) u[j] over j < i, and then u[i] = beta(i) z[i].
template <class S>
void substitute(int64_t count, int64_t width, const Left<S>& weights, Rows<const S> beta, Rows<S> z,
                Rows<S> u) {
  for (int64_t top = 0; top < count; top += kRegisterRows) {
    const int64_t rows = std::min<int64_t>(kRegisterRows, count - top);
    product(rows, width, top, weights.from_row(top), u, from_row(z, top), Into::add);
    each_vector<S>(rows, width, [=](int64_t row, int64_t at) {
      const int64_t i = top + row;
      const S* weight = weights.from_row(i).first;
      Lanes<S> sum = load(z(i, at));
      for (int64_t j = top; j < i; ++j) sum += load(u(j, at)) * weight[j * weights.depth_stride];
      store(z(i, at), sum);
      store(u(i, at), sum * *beta(i));
    });
  }
}

// Calls body(rows) with a step's rows of one head of a tensor [T, heads, width].
template <class S, class Body>
void with_rows(const TensorView& tensor, const Step& step, int64_t head, Body body) {
  with_float_type(tensor.dtype, [&]<class T>(std::type_identity<T>) {
    if constexpr (std::is_same_v<Compute<T>, S>) {
      T* first = tensor.as<T>() + step.begin * tensor.strides[0] + head * tensor.strides[1];
      body(Rows<T>{first, tensor.strides[0]});
    }
  });
}

template <class S>
[[gnu::noinline]] void read(const TensorView& tensor, const Step& step, int64_t head, S factor,
                            Rows<S> result) {
  const int64_t width = tensor.shape[2];
  with_rows<S>(tensor, step, head, [&](auto rows) {
    each_vector<S>(step.count, width, [=](int64_t i, int64_t at) {
      const int64_t left = width - at;
      Lanes<S> value{};
      if (left > 0) value = left >= kLanes<S> ? load(rows(i, at)) : load(rows(i, at), left);
      store(result(i, at), value * factor);
    });
  });
}

template <class S>
[[gnu::noinline]] void write(Rows<S> source, S factor, const TensorView& tensor, const Step& step,
                             int64_t head) {
  const int64_t width = tensor.shape[2];
  with_rows<S>(tensor, step, head, [&](auto rows) {
    for (int64_t i = 0; i < step.count; ++i) {
      sweep<S>(width, [=](auto place) { place.put(rows(i), load(source(i, place.at)) * factor); });
    }
  });
}

}  // namespace VARLEN_LANES
}  // namespace varlen::scan
