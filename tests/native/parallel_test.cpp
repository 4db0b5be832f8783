#include "base/parallel.h"

#include <gtest/gtest.h>

#include <vector>

namespace varlen {
namespace {

TEST(ParallelFor, CoversEachIndexOnceWithoutAnOpenMpRuntime) {
  for (int64_t count : {0, 1, 64, 1000}) {
    std::vector<int> visits(count);
    parallel_for(count, 64, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) ++visits[i];
    });
    EXPECT_EQ(visits, std::vector<int>(count, 1));
  }
}

}  // namespace
}  // namespace varlen
