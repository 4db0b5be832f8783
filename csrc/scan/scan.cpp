#include "scan/scan.h"

#include "base/fitting.h"
#include "base/huge_pages.h"

namespace varlen::scan {
namespace {

int64_t size_of(const TensorView& tensor, int dim) {
  require(tensor.ndim() == 3 && tensor.shape[1] > 0 && tensor.shape[2] > 0,
          "scan: q, k and v must be [T, heads, width], with some heads and some width");
  return tensor.shape[dim];
}

// For each token and value, a chunk's own pairs cost in proportion to its rows, and a state in
// proportion to the keys' width. A path that is one chunk needs no state. Without `delta`, pairs
// are so cheap that this pays up to about three times that width.
std::vector<Tree> trees_for(const Segments& segments, const Options& options, int64_t key_width) {
  if (options.delta) return trees_of(segments, 32);
  return trees_of(segments, 64, std::min(3 * key_width, kMostChunkRows));
}

}  // namespace

Job::Job(const Segments& segments, const Options& options, const Tensors& tensors,
         const Gradients* gradients)
    : options(options),
      tensors(tensors),
      gradients(gradients),
      heads(size_of(tensors.v, 1)),
      key_width(size_of(tensors.q, 2)),
      value_width(size_of(tensors.v, 2)),
      trees(trees_for(segments, options, key_width)) {
  const int64_t rows = segments.rows();
  const int64_t groups = tensors.q.shape[1];
  require(tensors.q.shape[0] == rows, "scan: segments has ", rows, " rows, but the tensors have ",
          tensors.q.shape[0]);
  require(options.team > 0 && options.team <= heads && heads % (groups * options.team) == 0,
          "scan: the heads do not divide into such teams");
  const DType dtype = tensors.q.dtype;
  const DType wide = wide_type(dtype);
  const auto for_each_head = [&](const TensorView& tensor) {
    return fits(tensor, wide, {rows, heads}, Dense::whole);
  };
  const auto for_each_team = [&](const TensorView& tensor) {
    const DType allowed = tensor.dtype == wide ? wide : dtype;
    return fits(tensor, allowed, {rows, heads / options.team, key_width}, Dense::whole);
  };
  const Dense output = gradients == nullptr ? Dense::whole : Dense::rows;
  require(
      fits(tensors.q, dtype, {rows, groups, key_width}, Dense::rows) &&
          fits(tensors.k, dtype, {rows, groups, key_width}, Dense::rows) &&
          fits(tensors.v, dtype, {rows, heads, value_width}, Dense::rows) &&
          fits(tensors.output, dtype, {rows, heads, value_width}, output) &&
          for_each_head(tensors.g) && for_each_head(tensors.beta) &&
          (!tensors.skip || (!options.delta && fits(*tensors.skip, wide, {heads}, Dense::whole))),
      "scan: the tensors do not fit each other");
  require(gradients == nullptr ||
              (for_each_team(gradients->q) && for_each_team(gradients->k) &&
               fits(gradients->v, dtype, {rows, heads, value_width}, Dense::whole) &&
               for_each_head(gradients->g) && for_each_head(gradients->beta) &&
               gradients->skip.has_value() == tensors.skip.has_value() &&
               (!gradients->skip || for_each_head(*gradients->skip))),
          "scan: the gradients do not fit the tensors");
}

void run(const Job& job) {
  const TensorView& written = job.gradients == nullptr ? job.tensors.output : job.gradients->v;
  prefer_huge_pages(written.data, written.numel() * written.itemsize);
  with_cpu_level([&](auto level) {
    job.gradients == nullptr ? forward<level()>(job) : backward<level()>(job);
  });
}

}  // namespace varlen::scan
