// The gated delta rule and Mamba 2's scan over segments on a CPU, with the same bits on any number
// of threads. Each head has a state S [K, V], which starts a path as 0. A token does
//
//   S ← exp(g) S,    z = v − Sᵀk (or just v),    S ← S + k ⊗ beta z,    output = scale Sᵀq + skip
//   v.
#pragma once

#include <optional>

#include "base/cpu_level.h"
#include "base/parallel.h"
#include "base/tensor.h"
#include "scan/trees.h"

namespace varlen::scan {

inline constexpr int64_t kMostChunkRows = 384;

struct Options {
  bool delta = true;  // whether z has the term Sᵀk
  double scale = 1;
  int64_t team = 1;  // the heads that a thread runs together; they share their q and k
};

// q and k are [T, G, K] and v [T, H, V], each with a dense last dimension. The rest is dense:
// `output` [T, H, V], and in float or double g and beta [T, H] and, without `delta`, `skip` [H].
struct Tensors {
  TensorView q, k, v, g, beta;
  std::optional<TensorView> skip;
  TensorView output;  // in a backward pass its gradient, which needs only a dense last dimension
};

// All are dense, and are written. The caller adds up the parts: q and k have a part for each team,
// [T, H / team, K], which may be in float, and `skip` has one for each row, [T, H].
struct Gradients {
  TensorView q, k, v, g, beta;
  std::optional<TensorView> skip;
};

struct Job {
  // Checks that the arguments fit each other. With `gradients` it is a backward pass.
  Job(const Segments& segments, const Options& options, const Tensors& tensors,
      const Gradients* gradients = nullptr);

  Options options;
  Tensors tensors;
  const Gradients* gradients;
  int64_t heads, key_width, value_width;
  std::vector<Tree> trees;

  // Calls body(zero of the type to compute in, tree, team) for each tree and team.
  template <class Body>
  void for_each_team(const Body& body) const {
    const int64_t teams = heads / options.team;
    parallel_each(std::ssize(trees) * teams, [&](int64_t task) {
      if (tensors.q.dtype == DType::f64) return body(0.0, trees[task / teams], task % teams);
      body(0.0F, trees[task / teams], task % teams);
    });
  }
};

void run(const Job& job);

template <CpuLevel>
void forward(const Job& job);
template <CpuLevel>
void backward(const Job& job);

}  // namespace varlen::scan
