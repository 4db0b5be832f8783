#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace varlen {

// The stable order of fewer than 2^32 keys. A radix sort: keys under 4,096 take one pass.
std::vector<uint32_t> argsort(std::span<const uint64_t> keys);

template <class T>
std::vector<T> sorted_by(const std::vector<T>& values, std::span<const uint64_t> keys) {
  std::vector<T> sorted;
  sorted.reserve(values.size());
  for (uint32_t index : argsort(keys)) sorted.push_back(values[index]);
  return sorted;
}

}  // namespace varlen
