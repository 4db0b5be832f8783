// What the ragged bindings share. They allocate their own results, since the planning that checks
// a call is also what finds the result's shape.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <stdexcept>
#include <string_view>

#include "bind/module.h"
#include "bind/tensor.h"
#include "ragged/lengths.h"

namespace varlen::ragged {

// A tensor, kept alive beside its view.
struct Held {
  explicit Held(nb::handle tensor) : object(nb::borrow(tensor)), view(view_of(tensor)) {}

  // Copies the tensor, unless its dimensions from `first` on are dense already.
  void make_dense(int first);

  nb::object object;
  TensorView view;
};

// Of the dtype and on the device of `like`, and not initialised.
Held new_tensor(const Held& like, Integers shape);

// Bytes on the device of `like`, from torch's allocator.
Held new_scratch(const Held& like, int64_t bytes);

// `values` as an int64 tensor on a GPU, which is a torch.device. Never waits for it.
Held upload(Integers values, nb::handle gpu);

// The entries of a contiguous int64 vector on the CPU.
std::span<int64_t> integers_of(const TensorView& tensor, const char* name = "lengths");

// Checks the offsets of `rows` rows on `device`. Those on a GPU cannot be read without waiting, so
// kernels there stay within bounds whatever they hold.
int64_t count_sequences(const TensorView& offsets, int64_t rows, const Device& device);

// Puts the name of the function that the user called before the message of an error in `body`.
template <class Body>
auto on_behalf_of(std::string_view caller, const Body& body) {
  try {
    return body();
  } catch (const std::invalid_argument& error) {
    fail(caller, ": ", error.what());
  } catch (const std::out_of_range& error) {
    fail<std::out_of_range>(caller, ": ", error.what());
  }
}

// Runs a CPU kernel, without the GIL unless it is so short that handing that over would show.
template <class Kernel>
void run_on_cpu(int64_t bytes, const Kernel& kernel) {
  std::optional<nb::gil_scoped_release> released;
  if (bytes > (64 << 10)) released.emplace();
  kernel();
}

}  // namespace varlen::ragged
