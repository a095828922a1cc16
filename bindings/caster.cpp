#include "caster.h"

#include "surekern/core/checks.h"

namespace surekern::binding {
namespace {

DeviceNumber device_number(Argument argument, int type, int number) {
  if (type == kDLCPU || type == kDLCUDAHost) return kCpu;
  if ((type == kDLCUDA || type == kDLCUDAManaged) && number >= 0) return number;
  argument.wrong_value(" is on DLPack device (", type, ", ", number,
                       "), but must be on the CPU or a CUDA device");
}

/// CuPy 14 divides a negative stride in bytes by the element size as if it were unsigned.
int64_t with_sign_restored(int64_t stride, int element_bytes) {
  const uint64_t bytes = uint64_t(stride) * element_bytes;
  const bool was_negative = stride > 0 && int64_t(bytes) < 0 && bytes / element_bytes == uint64_t(stride);
  return was_negative ? int64_t(bytes) / element_bytes : stride;
}

/// Built in place: copies of a view just written would stall on its stores.
DeviceNumber read_tensor(Argument argument, const DLTensor& tensor, detail::Array& view) {
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank) raise_too_many_axes(argument, tensor.ndim);
  if (tensor.ndim > 0 && !tensor.shape) argument.wrong_value(" has ", tensor.ndim, " axes, but no shape");
  if (tensor.dtype.lanes != 1) {
    argument.wrong_type(" has elements of ", tensor.dtype.lanes, " lanes, but must have scalars");
  }
  view.given = true;
  view.data = tensor.data ? reinterpret_cast<void*>(uintptr_t(tensor.data) + tensor.byte_offset) : nullptr;
  view.dtype = DType(tensor.dtype.code << 8 | tensor.dtype.bits);
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    view.shape.push_back(tensor.shape[axis]);
    if (tensor.strides)
      view.strides.push_back(detail::usable_stride(
          tensor.shape[axis], with_sign_restored(tensor.strides[axis], tensor.dtype.bits / 8)));
  }
  if (!tensor.strides) view.strides = detail::row_major_strides(view.shape);
  return device_number(argument, tensor.device.device_type, tensor.device.device_id);
}

[[noreturn]] void raise_unexportable(Argument argument, const nb::python_error& error) {
  const bool is_refusal = error.matches(PyExc_Exception) && !error.matches(PyExc_MemoryError);
  if (!is_refusal) throw error;
  const std::string reason = nb::str(error.value()).c_str();
  argument.wrong_type(" cannot be passed through DLPack: ", reason.substr(0, reason.find('\n')));
}

const DLPackExchangeAPI* find_table(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* header =
      static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return table && table->dltensor_from_py_object_no_sync && table->current_work_stream ? table : nullptr;
}

nb::object export_capsule(nb::handle array, std::optional<intptr_t> stream) {
  const nb::object method = array.attr("__dlpack__");
  const nb::object on = stream ? nb::object(nb::int_(*stream)) : nb::none();
  try {
    return method(nb::arg("stream") = on,
                  nb::arg("max_version") = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return method(nb::arg("stream") = on);  // a producer from before DLPack 1.0
}

}  // namespace

std::string device_name(DeviceNumber device) {
  return device == kCpu ? "cpu" : "cuda:" + std::to_string(device);
}

DType parse_dtype(const std::string& name) {
  for (int code = kDLInt; code <= kDLFloat8_e8m0fnu; ++code) {
    for (int bits = 8; bits <= 128; bits *= 2) {
      if (detail::name_of(DType(code << 8 | bits)) == name) return DType(code << 8 | bits);
    }
  }
  return DType(kDLOpaqueHandle << 8 | 8);
}

const DLPackExchangeAPI* exchange_table(nb::handle array) {
  // The last few types, under the GIL. Each is kept alive, so that no other type can take its address.
  static struct {
    PyObject* type;
    const DLPackExchangeAPI* table;
  } recent[8];
  static unsigned oldest = 0;
  const nb::handle type = array.type();
  for (const auto& entry : recent) {
    if (entry.type == type.ptr()) return entry.table;
  }
  const DLPackExchangeAPI* table = find_table(type);
  auto& entry = recent[oldest++ % std::size(recent)];
  const nb::object evicted = nb::steal(entry.type);
  entry = {type.inc_ref().ptr(), table};
  return table;
}

DeviceNumber import_by_table(Argument argument, nb::handle array, const DLPackExchangeAPI& table,
                             detail::Array& view) {
  DLTensor tensor;
  if (table.dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) raise_unexportable(argument, {});
  return read_tensor(argument, tensor, view);
}

std::optional<DLTensor> peek(nb::handle array) {
  const DLPackExchangeAPI* table = exchange_table(array);
  DLTensor tensor;
  if (table && table->dltensor_from_py_object_no_sync(array.ptr(), &tensor) == 0) return tensor;
  PyErr_Clear();
  return std::nullopt;
}

bool is_row_major(const DLTensor& tensor) {
  int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0 && tensor.strides; stride *= tensor.shape[axis--]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
  }
  return true;
}

void* current_stream(const DLPackExchangeAPI& table, DeviceNumber device) {
  void* stream = nullptr;
  if (table.current_work_stream(kDLCUDA, device, &stream) != 0) throw nb::python_error();
  return stream;
}

DeviceNumber device_of(Argument argument, nb::handle array) {
  if (!nb::hasattr(array, "__dlpack__")) argument.wrong_kind(array, "an array (an object with __dlpack__)");
  if (!nb::hasattr(array, "__dlpack_device__")) return import_by_capsule(argument, array, {}).device;
  nb::object answer;
  try {
    answer = array.attr("__dlpack_device__")();
  } catch (const nb::python_error& error) {
    raise_unexportable(argument, error);
  }
  int type, number;
  try {
    type = nb::cast<int>(nb::int_(nb::object(answer[0])));
    number = nb::cast<int>(nb::int_(nb::object(answer[1])));
  } catch (const std::exception&) {
    argument.wrong_type("'s __dlpack_device__ did not return a pair of 32-bit integers");
  }
  return device_number(argument, type, number);
}

Imported import_by_capsule(Argument argument, nb::handle array, std::optional<intptr_t> stream) {
  nb::object capsule;
  try {
    capsule = export_capsule(array, stream);
  } catch (const nb::python_error& error) {
    raise_unexportable(argument, error);
  }

  // The capsule is only borrowed from: its own destructor frees the tensor.
  Imported imported;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    const auto& managed =
        *static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (managed.version.major != DLPACK_MAJOR_VERSION) {
      argument.wrong_type(" came as DLPack ", managed.version.major, ", but must be version ",
                          DLPACK_MAJOR_VERSION);
    }
    imported.device = read_tensor(argument, managed.dl_tensor, imported.view);
    // What is written to a copy would be lost.
    imported.read_only = managed.flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED);
  } else if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    imported.device = read_tensor(
        argument, static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor,
        imported.view);
  } else {
    argument.wrong_type("'s __dlpack__ did not return an unused DLPack capsule");
  }
  // Results and scratch are sized from it before the operation checks it.
  require(argument.function, detail::check_sizes(argument.name, imported.view));
  imported.capsule = std::move(capsule);
  return imported;
}

void reinterpret(Argument argument, detail::Array& view, DType dtype) {
  if (detail::size_of(dtype) == detail::size_of(view.dtype)) {
    view.dtype = dtype;
    return;
  }
  const bool is_pairs = detail::size_of(dtype) == 2 * detail::size_of(view.dtype) && view.rank() > 0 &&
                        view.shape.back() == 2 &&
                        (view.empty() || view.strides == detail::row_major_strides(view.shape));
  if (!is_pairs) argument.wrong_type(" is ", view.dtype, ", which cannot be read as ", dtype);
  view = AnyOutput{view.data, dtype, detail::without_last(view.shape)};
}

}  // namespace surekern::binding
