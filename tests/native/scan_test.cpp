// The Python tests compare these kernels with their recurrences. Here they run under the
// sanitizers, on tight memory: every level must give what the first gives, on any thread count.
#include "scan/scan.h"

#include <gtest/gtest.h>

#include <numeric>

#include "convolution/convolution.h"
#include "levels.h"
#include "operands.h"
#include "product/grouped.h"
#include "threads.h"

namespace varlen {
namespace {

Segments random_tree(Dice& dice) {
  std::vector<int64_t> lengths;
  std::vector<int64_t> parents;
  for (int64_t index = 0; index < 4; ++index) {
    lengths.push_back(index == 1 ? dice.pick({64, 70}) : dice.pick({0, 1, 2, 9}));
    parents.push_back(dice.between(-1, index - 1));
  }
  return {lengths, parents};
}

std::vector<TensorView> views_of(std::vector<Tensor>& tensors) {
  std::vector<TensorView> views(tensors.size());
  std::ranges::transform(tensors, views.begin(), [](Tensor& each) { return each.on({}); });
  return views;
}

// run(level, results) writes all of `results`, which start as NaN.
template <class Run>
void expect_agreement(const std::vector<Tensor>& blank, double bound, Run run) {
  std::vector<Tensor> first = blank;
  run(std::integral_constant<CpuLevel, CpuLevel::baseline>{}, views_of(first));
  at_each_level([&](auto level) {
    if constexpr (level() != CpuLevel::avx512_bf16) {
      const KernelThreads threads(3);
      std::vector<Tensor> found = blank;
      run(level, views_of(found));
      EXPECT_TRUE(level() != CpuLevel::baseline || found == first);
      for (size_t i = 0; i < found.size(); ++i) {
        const std::vector<double> wanted = first[i].values();
        const double error = std::transform_reduce(
            wanted.begin(), wanted.end(), found[i].values().begin(), 0.0, std::plus(),
            [](double a, double b) { return (a - b) * (a - b); });
        const double size = std::inner_product(wanted.begin(), wanted.end(), wanted.begin(), 0.0);
        EXPECT_LE(error, bound * bound * size) << "result " << i;
      }
    }
  });
}

// A rounding in 16 bits, and the sums' in the others.
constexpr double kBounds[] = {0x1p-10, 0x1p-7, 0x1p-18, 0x1p-47};

TEST(Scan, AllLevelsAgree) {
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Segments segments = random_tree(dice);
    const DType dtype = kFloatTypes[seed % 4];
    const DType wide = dtype == DType::f64 ? dtype : DType::f32;
    const scan::Options options{.delta = seed < 4, .scale = 0.5, .team = dice.between(1, 2)};
    const int64_t rows = segments.rows();
    const int64_t keys = dice.pick({1, 8, 33});
    const int64_t values = dice.pick({3, 16, 33});
    const auto within = [&](double low, double high) {
      return [&dice, low, high] { return low + (high - low) * dice.between(0, 64) / 64; };
    };
    std::vector<Tensor> inputs{Tensor(dtype, {rows, 1, keys}, 3).fill(dice),
                               Tensor(dtype, {rows, 1, keys}).fill(within(-0.2, 0.2)),
                               Tensor(dtype, {rows, 2, values}, 1, 1).fill(dice),
                               Tensor(wide, {rows, 2}).fill(within(-0.3, 0)),
                               Tensor(wide, {rows, 2}).fill(within(0, 1)),
                               Tensor(wide, {2}).fill(dice),
                               Tensor(dtype, {rows, 2, values}, 2).fill(dice)};
    const Tensor of_values(dtype, {rows, 2, values});
    const Tensor of_keys(wide, {rows, 2 / options.team, keys});
    std::vector<Tensor> blank{of_values, of_keys, of_keys, of_values};
    blank.resize(options.delta ? 6 : 7, Tensor(wide, {rows, 2}));
    expect_agreement(blank, kBounds[seed % 4], [&](auto level, const auto& out) {
      const auto in = views_of(inputs);
      scan::Tensors tensors{in[0], in[1], in[2], in[3], in[4], {}, out[0]};
      scan::Gradients gradients{out[1], out[2], out[3], out[4], out[5], {}};
      if (!options.delta) {
        tensors.skip = in[5];
        gradients.skip = out[6];
      }
      scan::forward<level()>(scan::Job(segments, options, tensors));
      tensors.output = in[6];
      scan::backward<level()>(scan::Job(segments, options, tensors, &gradients));
    });
  }
}

TEST(Scan, AChainKeepsTwoStates) {
  std::vector<int64_t> parents(1000);
  std::iota(parents.begin(), parents.end(), -1);
  const auto trees = scan::trees_of({std::vector<int64_t>(1000, 100), parents}, 64);
  ASSERT_EQ(trees.size(), 1);
  EXPECT_EQ(trees[0].slots, 2);
}

TEST(Scan, OnlyAShortSegmentWithoutRelativesStaysWhole) {
  const std::vector<int64_t> lengths{100, 101, 70, 70, 90, 0};
  const std::vector<int64_t> parents{-1, -1, -1, 2, -1, 4};
  std::vector<int64_t> longest;
  for (const scan::Tree& tree : scan::trees_of({lengths, parents}, 64, 100)) {
    longest.push_back(tree.longest_step);
  }
  EXPECT_EQ(longest, (std::vector<int64_t>{64, 64, 100, 90}));
}

TEST(Convolution, AllLevelsAgree) {
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Segments segments = random_tree(dice);
    const DType dtype = kFloatTypes[seed % 4];
    const std::vector<int64_t> shape{segments.rows(), dice.pick({1, 33, 531})};
    const Tensor weights(dtype == DType::f64 ? dtype : DType::f32, {dice.between(2, 5), shape[1]});
    std::vector<Tensor> inputs{Tensor(dtype, shape, 3, 1).fill(dice), Tensor(weights).fill(dice),
                               Tensor(dtype, shape, 1).fill(dice)};
    const std::vector<Tensor> blank{Tensor(dtype, shape), Tensor(dtype, shape), weights};
    expect_agreement(blank, kBounds[seed % 4], [&](auto level, const auto& out) {
      const auto in = views_of(inputs);
      const convolution::Gradients gradients{out[1], out[2]};
      convolution::run_on_cpu<level()>({segments, seed < 4, {in[0], in[1], out[0]}});
      convolution::run_on_cpu<level()>({segments, seed < 4, {in[0], in[1], in[2]}, &gradients});
    });
  }
}

TEST(GroupedProduct, AnEmptyGroupGivesZeros) {
  Tensor ends = Tensor(DType::i64, {3}).fill([ends = std::vector{2, 2, 3}, at = 0]() mutable {
    return ends[at++];
  });
  Tensor left = Tensor(DType::f32, {1, 3}).fill([] { return 2; });
  Tensor right = Tensor(DType::f32, {3, 1}).fill([next = 0]() mutable { return ++next; });
  Tensor result(DType::f32, {3, 1, 1});
  grouped_product(left.on({}), right.on({}), ends.on({}), result.on({}));
  EXPECT_EQ(result.values(), (std::vector<double>{6, 0, 6}));
}

}  // namespace
}  // namespace varlen
