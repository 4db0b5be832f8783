#include "activation/cpu_tables.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <numeric>
#include <vector>

#include "base/lanes_memory.h"

namespace varlen::activation {
namespace {

constexpr int64_t kEntries = 1 << 16;
constexpr size_t kTablesKept = 16;  // of 128 to 512 KiB each

struct Table {
  std::array<RunKernel, 2> fills;
  DType dtype;
  Parameters parameters;
  std::vector<char> entries;
};

template <class Number>
std::vector<char> filled(const TableKernels& kernels, const Parameters& parameters,
                         std::vector<Number> inputs, Number one) {
  const size_t numbers = kernels.fills[1] == nullptr ? 1 : 2;
  // One entry to spare: a 16-bit lookup may read 32 bits.
  std::vector<char> entries((kEntries + 1) * numbers * sizeof(Number));
  std::vector<Number> results(kEntries);
  std::vector<Number> grads(kEntries, one);
  char* const data[] = {reinterpret_cast<char*>(results.data()),
                        reinterpret_cast<char*>(inputs.data()),
                        reinterpret_cast<char*>(grads.data())};
  for (size_t number = 0; number < numbers; ++number) {
    kernels.fills[number](&parameters, data, kEntries);
    for (size_t i = 0; i < kEntries; ++i)
      std::memcpy(&entries[(i * numbers + number) * sizeof(Number)], &results[i], sizeof(Number));
  }
  return entries;
}

std::vector<char> entries_of(const Op& op, const TableKernels& kernels) {
  std::vector<uint16_t> patterns(kEntries);
  std::iota(patterns.begin(), patterns.end(), 0);
  if (kernels.rounded) return filled<uint16_t>(kernels, op.parameters, std::move(patterns), 0);
  std::vector<float> values(kEntries);
  std::transform(patterns.begin(), patterns.end(), values.begin(), [&](uint16_t bits) {
    return op.dtype == DType::f16 ? widen(Half{bits}) : widen(BFloat16{bits});
  });
  return filled(kernels, op.parameters, std::move(values), 1.0F);
}

}  // namespace

std::optional<Runner> table_runner(const Op& op) {
  const TableKernels kernels =
      with_cpu_level([&](auto level) { return find_table_kernels<level()>(op); });
  if (kernels.look_up == nullptr) return std::nullopt;

  // Latest used first. Each calling thread has its own, so no lock can be held across a fork.
  thread_local std::list<Table> tables;
  const auto found = std::find_if(tables.begin(), tables.end(), [&](const Table& table) {
    return table.fills == kernels.fills && table.dtype == op.dtype &&
           table.parameters == op.parameters;
  });
  if (found != tables.end()) {
    tables.splice(tables.begin(), tables, found);
  } else {
    if (tables.size() == kTablesKept) tables.pop_back();
    tables.push_front({kernels.fills, op.dtype, op.parameters, entries_of(op, kernels)});
  }
  return Runner{kernels.look_up, tables.front().entries.data()};
}

}  // namespace varlen::activation
