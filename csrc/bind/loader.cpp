#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bind/module.h"
#include "bind/store_arrays.h"
#include "collate/prefetcher.h"

namespace varlen {
namespace {

using namespace nb::literals;
using Place = std::array<int64_t, 5>;
using Lent = std::pair<uintptr_t, size_t>;  // An address and a size in bytes.
using AnyArray = nb::ndarray<nb::numpy>;

constexpr std::array<const char*, 7> kFieldNames = {
    "input_ids", "position_ids",  "attention_mask", "token_type_ids",
    "labels",    "cu_seq_lens_q", "loss_positions"};

const char* name_of(Field field) { return kFieldNames.at(static_cast<size_t>(field)); }

std::span<std::byte> memory_of(Lent lent) {
  return {reinterpret_cast<std::byte*>(lent.first), lent.second};
}

// A capsule that keeps a batch's block out of the pool.
nb::capsule owner_of(const FilledBatch& batch) {
  require<std::logic_error>(batch.block != nullptr, "this batch lies in lent memory");
  using Block = std::shared_ptr<std::byte>;
  return {new Block(batch.block), [](void* block) noexcept { delete static_cast<Block*>(block); }};
}

nb::dict arrays(const FilledBatch& batch) {
  const nb::capsule owner = owner_of(batch);
  nb::dict views;
  for (const Placement& tensor : batch.layout.tensors) {
    const std::array<size_t, 2> shape = {static_cast<size_t>(tensor.shape[0]),
                                         static_cast<size_t>(tensor.shape[1])};
    const nb::dlpack::dtype dtype = tensor.dtype == DType::i64   ? nb::dtype<int64_t>()
                                    : tensor.dtype == DType::i32 ? nb::dtype<int32_t>()
                                                                 : nb::dtype<float>();
    views[name_of(tensor.field)] = AnyArray(batch.block.get() + tensor.offset, tensor.ndim,
                                            shape.data(), owner, nullptr, dtype);
  }
  return views;
}

// Each tensor's name, dtype, shape and offset in bytes.
auto placements(const FilledBatch& batch) {
  std::vector<std::tuple<std::string_view, std::string_view, std::vector<int64_t>, int64_t>> all;
  for (const Placement& tensor : batch.layout.tensors) {
    const char* dtype = tensor.dtype == DType::i64   ? "int64"
                        : tensor.dtype == DType::i32 ? "int32"
                                                     : "float32";
    all.emplace_back(name_of(tensor.field), dtype,
                     std::vector(tensor.shape.begin(), tensor.shape.begin() + tensor.ndim),
                     tensor.offset);
  }
  return all;
}

std::optional<OutArray<uint8_t>> own_block(const FilledBatch& batch) {
  if (!batch.block) return std::nullopt;
  return OutArray<uint8_t>(batch.block.get(), {static_cast<size_t>(batch.layout.bytes)},
                           owner_of(batch));
}

void make_collator(Collator* self, const std::vector<std::shared_ptr<Store>>& stores, uint64_t seed,
                   bool padded, bool pad_left, int64_t multiple, int64_t pad_id, int64_t max_length,
                   std::pair<int64_t, int64_t> fixed_shape, bool truncates, bool loss_positions,
                   const std::vector<int64_t>& special_ids,
                   std::optional<std::tuple<double, int64_t, int64_t>> masking) {
  Format format{seed,
                padded,
                pad_left,
                multiple,
                pad_id,
                max_length,
                fixed_shape.first,
                fixed_shape.second,
                truncates,
                loss_positions,
                SpecialTokens(special_ids),
                {}};
  if (masking) {
    const auto [probability, mask_id, vocab_size] = *masking;
    format.masking.emplace(probability, mask_id, vocab_size, format.special);
  }
  new (self) Collator({stores.begin(), stores.end()}, std::move(format));
}

void make_prefetcher(Prefetcher* self, const std::shared_ptr<Plan>& plan,
                     const std::shared_ptr<Collator>& collator, const BlockPool& pool, Place start,
                     int64_t batches_per_step, int64_t rank, int64_t world_size, int threads,
                     const std::vector<Lent>& lent) {
  std::vector<std::span<std::byte>> memory(lent.size());
  std::transform(lent.begin(), lent.end(), memory.begin(), memory_of);
  Schedule schedule(plan, {batches_per_step, rank, world_size},
                    {start[0], start[1], start[2], start[3], start[4]});
  new (self) Prefetcher(std::move(schedule), collator, pool, threads, memory);
}

// A batch that is ready is taken with the GIL held: getting it back from a busy Python thread
// takes milliseconds.
std::optional<FilledBatch> take(Prefetcher& prefetcher, Lent lent) {
  while (!prefetcher.ready()) {
    without_gil([&] { prefetcher.help(std::chrono::milliseconds(50)); });
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  return prefetcher.take(memory_of(lent));
}

// Of the samples over max_length that have loss tokens, how many keep none when truncated; and how
// many samples were looked at. That is all of them, or runs spread evenly over a large store.
std::pair<int64_t, int64_t> count_silenced(const Store& store, int64_t max_length, int64_t first) {
  constexpr int64_t kRun = 1024;
  const int64_t stride = std::max(kRun, store.size() / kRun);
  int64_t silenced = 0;
  int64_t seen = 0;
  for (int64_t start = 0; start < store.size(); start += stride) {
    for (int64_t i = start; i < std::min(start + kRun, store.size()); ++i, ++seen) {
      if (store.length(i) <= max_length) continue;
      const Sample sample = store.sample(i);
      if (sample.count_loss(first, max_length) == 0 &&
          sample.count_loss(first, sample.length) > 0) {
        ++silenced;
      }
    }
  }
  return {silenced, seen};
}

void bind(nb::module_& module) {
  nb::class_<Collator>(module, "Collator")
      .def("__init__", make_collator, "stores"_a, "seed"_a, "padded"_a, "pad_left"_a, "multiple"_a,
           "pad_id"_a, "max_length"_a, "fixed_shape"_a, "truncates"_a, "loss_positions"_a,
           "special_ids"_a, "masking"_a.none());
  nb::class_<BlockPool>(module, "BlockPool").def(nb::init<size_t>());
  nb::class_<FilledBatch>(module, "FilledBatch")
      .def("arrays", arrays)
      .def("placements", placements)
      .def("own_block", own_block)
      .def("bytes", [](const FilledBatch& batch) { return batch.layout.bytes; })
      .def("longest", [](const FilledBatch& batch) { return batch.layout.longest; })
      .def("take_facts",
           [](FilledBatch& batch) {
             return std::tuple(to_array(std::move(batch.sample_ids)),
                               to_array(std::move(batch.lengths)), batch.step_tokens,
                               batch.step_targets, batch.ends_step);
           })
      .def("after", [](const FilledBatch& batch) {
        const Position& after = batch.after;
        return std::tuple(after.epoch, after.window, after.batch, after.earlier, after.dealt);
      });
  nb::class_<Prefetcher>(module, "Prefetcher")
      .def("__init__", make_prefetcher, "plan"_a, "collator"_a, "pool"_a, "start"_a,
           "batches_per_step"_a, "rank"_a, "world_size"_a, "threads"_a, "lent"_a)
      .def("take", take)
      .def("stop", &Prefetcher::stop);
  module.def("count_silenced", count_silenced, nb::call_guard<nb::gil_scoped_release>());
}

const Binder kBinder(bind);

}  // namespace
}  // namespace varlen
