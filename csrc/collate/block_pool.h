#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace varlen {

// Memory for batches. Fresh pages cost more to fault in than to fill, so a block comes back here
// when its last user lets go, and no sooner. It takes no lock, and so works across a fork.
// Copies share their blocks.
class BlockPool {
 public:
  explicit BlockPool(size_t most_kept);

  // At least `bytes`, aligned to a cache line. It may outlive the pool.
  std::shared_ptr<std::byte> take(int64_t bytes) const;

 private:
  class Shelf;
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace varlen
