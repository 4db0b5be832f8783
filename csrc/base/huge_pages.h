#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace varlen {

// Asks for huge pages under a large host buffer that is about to be written for the first time.
// Faulting it in 4 KiB at a time takes several times as long as any of our kernels.
inline void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < static_cast<int64_t>(2 * kHugePage)) return;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Only a hint: it may fail.
}

}  // namespace varlen
