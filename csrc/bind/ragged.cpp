#include "bind/ragged.h"

#include <algorithm>

#include "base/huge_pages.h"
#include "ragged/upload.h"

namespace varlen::ragged {
namespace {

using namespace nb::literals;

nb::handle new_empty_name() {
  static const nb::handle name = PyUnicode_InternFromString("new_empty");
  return name;
}

}  // namespace

void Held::make_dense(int first) {
  if (!view.is_contiguous(first)) *this = Held(object.attr("contiguous")());
}

Held new_tensor(const Held& like, Integers shape) {
  const nb::object sizes = nb::steal(PyTuple_New(std::ssize(shape)));
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    PyTuple_SET_ITEM(sizes.ptr(), dim, nb::int_(shape[dim]).release().ptr());
  }
  Held tensor(like.object.attr(new_empty_name())(sizes));
  const TensorView& view = tensor.view;
  if (!view.device.cuda) prefer_huge_pages(view.data, view.numel() * view.itemsize);
  return tensor;
}

Held new_scratch(const Held& like, int64_t bytes) {
  const int64_t elements = ceil_div(bytes, like.view.itemsize);
  return new_tensor(like, {&elements, 1});
}

Held upload(Integers values, nb::handle gpu) {
  const nb::object torch = nb::borrow(PyImport_AddModule("torch"));
  const nb::object int64 = torch.attr("int64");
  Held table(torch.attr("empty")(values.size(), "dtype"_a = int64, "device"_a = gpu));
  bool sent = false;
  with_device(
      table.view.device, [] { fail("only a GPU takes uploads"); },
      [&](const auto& device) {
        sent = upload_by_launch(values, table.view.as<int64_t>(), device);
      });
  if (!sent) {
    // torch keeps pinned memory from being used again until the copy is done.
    const Held pinned(torch.attr("empty")(values.size(), "dtype"_a = int64, "device"_a = "cpu",
                                          "pin_memory"_a = true));
    std::ranges::copy(values, pinned.view.as<int64_t>());
    table.object.attr("copy_")(pinned.object, "non_blocking"_a = true);
  }
  return table;
}

std::span<int64_t> integers_of(const TensorView& tensor, const char* name) {
  require(!tensor.device.cuda && tensor.dtype == DType::i64 && tensor.ndim() == 1 &&
              tensor.is_contiguous(),
          name, " must be a contiguous int64 vector on the CPU");
  return {tensor.as<int64_t>(), static_cast<size_t>(tensor.shape[0])};
}

int64_t count_sequences(const TensorView& offsets, int64_t rows, const Device& device) {
  require(offsets.device == device && offsets.dtype == DType::i64 && offsets.ndim() == 1 &&
              offsets.is_contiguous() && offsets.shape[0] > (rows > 0 ? 1 : 0),
          "offsets must be a contiguous int64 vector on the data's device");
  if (!device.cuda) require_offsets(integers_of(offsets), rows);
  return offsets.shape[0] - 1;
}

}  // namespace varlen::ragged
