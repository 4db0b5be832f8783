#include "bind/tensor.h"

#include <dlpack/dlpack.h>

namespace varlen {
namespace {

namespace nb = nanobind;

// Both are set once, under the GIL, and live as long as the process.
PyTypeObject* tensor_type = nullptr;
const DLPackExchangeAPI* exchange = nullptr;

void load_exchange_api() {
  nb::object type = nb::module_::import_("torch").attr("Tensor");
  nb::object capsule = type.attr("__dlpack_c_exchange_api__");
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (header == nullptr) throw nb::python_error();
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  require<std::runtime_error>(header != nullptr, "this torch does not speak DLPack ",
                              DLPACK_MAJOR_VERSION, "; upgrade varlen");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
}

DType dtype_of(DLDataType type) {
  if (type.code == kDLBfloat) return DType::bf16;
  if (type.code == kDLFloat) {
    return type.bits == 16 ? DType::f16 : type.bits == 32 ? DType::f32 : DType::f64;
  }
  if (type.code == kDLInt && type.bits >= 32) return type.bits == 32 ? DType::i32 : DType::i64;
  return DType::other;
}

Device device_of(DLDevice source) {
  if (source.device_type == kDLCPU || source.device_type == kDLCUDAHost) return {};
  require(source.device_type == kDLCUDA, "varlen takes only CPU and CUDA tensors");
  Device device{true, source.device_id};
  if (exchange->current_work_stream(kDLCUDA, device.index, &device.stream) != 0) {
    throw nb::python_error();
  }
  return device;
}

}  // namespace

TensorView view_of(nb::handle tensor) {
  if (exchange == nullptr) load_exchange_api();
  if (PyObject_TypeCheck(tensor.ptr(), tensor_type) == 0) {
    throw nb::type_error(
        message("expected a tensor, got ", Py_TYPE(tensor.ptr())->tp_name).c_str());
  }
  DLTensor source;
  if (exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &source) != 0) {
    throw nb::python_error();
  }
  const auto ndim = static_cast<size_t>(source.ndim);
  return {.data = static_cast<char*>(source.data) + source.byte_offset,
          .shape = {source.shape, ndim},
          .strides = {source.strides, ndim},
          .itemsize = ceil_div(source.dtype.bits * source.dtype.lanes, 8),
          .dtype = dtype_of(source.dtype),
          .device = device_of(source.device)};
}

bool try_view_of(nb::handle tensor, TensorView& view) noexcept {
  try {
    view = view_of(tensor);
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace varlen
