#include "activation/cpu_tables.h"

#include <algorithm>
#include <list>
#include <numeric>
#include <vector>

#include "base/lanes_memory.h"

namespace varlen::activation {
namespace {

constexpr int64_t kEntries = 1 << 16;
constexpr size_t kTablesKept = 16;  // of 128 or 256 KiB each

struct Table {
  RunKernel fill;
  DType dtype;
  Parameters parameters;
  std::vector<char> entries;
};

template <class Entry>
std::vector<char> filled(RunKernel fill, const Parameters& parameters, std::vector<Entry> inputs,
                         Entry one) {
  // One entry to spare: a 16-bit lookup may read 32 bits.
  std::vector<char> entries((kEntries + 1) * sizeof(Entry));
  std::vector<Entry> grads(kEntries, one);
  char* const data[] = {entries.data(), reinterpret_cast<char*>(inputs.data()),
                        reinterpret_cast<char*>(grads.data())};
  fill(&parameters, data, kEntries);
  return entries;
}

std::vector<char> entries_of(const Op& op, RunKernel fill, bool rounded) {
  std::vector<uint16_t> patterns(kEntries);
  std::iota(patterns.begin(), patterns.end(), 0);
  if (rounded) return filled<uint16_t>(fill, op.parameters, std::move(patterns), 0);
  std::vector<float> values(kEntries);
  std::transform(patterns.begin(), patterns.end(), values.begin(), [&](uint16_t bits) {
    return op.dtype == DType::f16 ? widen(Half{bits}) : widen(BFloat16{bits});
  });
  return filled(fill, op.parameters, std::move(values), 1.0F);
}

}  // namespace

std::optional<Runner> table_runner(const Op& op) {
  const TableKernels kernels =
      with_cpu_level([&](auto level) { return find_table_kernels<level()>(op); });
  if (kernels.fill == nullptr) return std::nullopt;

  // Latest used first. Each calling thread has its own, so no lock can be held across a fork.
  thread_local std::list<Table> tables;
  const auto found = std::find_if(tables.begin(), tables.end(), [&](const Table& table) {
    return table.fill == kernels.fill && table.dtype == op.dtype &&
           table.parameters == op.parameters;
  });
  if (found != tables.end()) {
    tables.splice(tables.begin(), tables, found);
  } else {
    if (tables.size() == kTablesKept) tables.pop_back();
    tables.push_front(
        {kernels.fill, op.dtype, op.parameters, entries_of(op, kernels.fill, kernels.rounded)});
  }
  return Runner{kernels.look_up, tables.front().entries.data()};
}

}  // namespace varlen::activation
