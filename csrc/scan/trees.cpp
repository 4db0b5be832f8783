#include "scan/trees.h"

#include <algorithm>
#include <functional>

#include "segments/chunks.h"

namespace varlen::scan {
namespace {

void assign_slots(Tree& tree) {
  std::vector<int64_t> free;
  for (int64_t index = 0; index < std::ssize(tree.steps); ++index) {
    Step& step = tree.steps[index];
    if (step.last_follower >= 0) {
      if (free.empty()) free.push_back(tree.slots++);
      step.slot = free.back();
      free.pop_back();
    }
    if (step.before >= 0 && tree.steps[step.before].last_follower == index) {
      free.push_back(tree.steps[step.before].slot);
    }
  }
}

}  // namespace

std::vector<Tree> trees_of(const Segments& segments, int64_t chunk_rows, int64_t whole_rows) {
  struct Place {
    int64_t tree, step;
  };
  std::vector<Tree> trees;
  std::vector<Place> places;  // for each chunk
  for (const Chunk& chunk : chunks_of(segments, chunk_rows, whole_rows)) {
    const Place before = chunk.before < 0 ? Place{std::ssize(trees), -1} : places[chunk.before];
    if (chunk.before < 0) trees.emplace_back();
    Tree& tree = trees[before.tree];
    places.push_back({before.tree, std::ssize(tree.steps)});
    if (before.step >= 0) tree.steps[before.step].last_follower = places.back().step;
    tree.steps.push_back({.begin = chunk.begin,
                          .count = chunk.count,
                          .before = before.step,
                          .rows_before = tree.rows});
    tree.rows += chunk.count;
    tree.longest_step = std::max(tree.longest_step, chunk.count);
  }
  std::ranges::for_each(trees, assign_slots);
  std::ranges::sort(trees, std::greater{}, &Tree::rows);
  return trees;
}

}  // namespace varlen::scan
