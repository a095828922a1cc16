#include "call.h"

namespace surekern::binding {

Call::~Call() {
  for (void* memory : own_scratch_) compiled::release(memory, cuda_);
  int ours;
  // A destructor cannot report, and the device was usable when the call began.
  if (previous_device_ != kCpu && previous_device_ != device_)
    (void)compiled::switch_device(previous_device_, ours);
}

void Call::settle_device(Argument argument, DeviceNumber device, const DLPackExchangeAPI* table) {
  if (first_name_) {
    if (device == device_) return;
    argument.wrong_value(" is on ", device_name(device), ", but ", first_name_, " is on ",
                         device_name(device_));
  }
  first_name_ = argument.name;
  first_table_ = table;
  device_ = device;
  if (on_cpu()) return;
  require(compiled::switch_device(device, previous_device_));
  void* stream = nullptr;
  if (!given_stream_.is_none()) {
    stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(given_stream_));
  } else if (table) {
    stream = current_stream(*table, device);
  }
  cuda_.stream = static_cast<CUstream_st*>(stream);
}

void Call::import_array(Argument argument, nb::handle array, bool writes, detail::Array& view) {
  if (const DLPackExchangeAPI* table = exchange_table(array)) {
    settle_device(argument, import_by_table(argument, array, *table, view), table);
    // An array of another framework than the first may still be in the making on another stream.
    if (on_cpu() || table == first_table_ || current_stream(*table, device_) == cuda_.stream) return;
  } else {
    settle_device(argument, device_of(argument, array), nullptr);
  }
  std::optional<intptr_t> stream;
  constexpr intptr_t kDefaultStream = 1;  // the protocol forbids 0
  if (!on_cpu()) stream = cuda_.stream ? reinterpret_cast<intptr_t>(cuda_.stream) : kDefaultStream;
  Imported imported = import_by_capsule(argument, array, stream);
  settle_device(argument, imported.device, nullptr);
  if (writes && imported.read_only) argument.wrong_value(" is read-only, but must be writable");
  kept_alive_.push_back(std::move(imported.capsule));
  view = imported.view;
}

void Call::read_array(const char* name, nb::handle value, bool writes, detail::Array& view) {
  const Argument argument{function_, name};
  const bool is_first = !first_;
  if (is_first) first_ = value;
  if (value.is_none() && !is_first) return;
  if (!is_dry_ && exchange_table(value)) return import_array(argument, value, writes, view);

  if (nb::isinstance<Spec>(value)) {
    const Spec& spec = nb::cast<const Spec&>(value);
    if (is_first) {
      is_dry_ = true;
      device_ = spec.on_gpu ? 0 : kCpu;
    }
    Dims shape;
    for (int64_t size : spec.shape) {
      if (!shape.push_back(size)) raise_too_many_axes(argument, int64_t(spec.shape.size()));
    }
    view = AnyOutput{nullptr, spec.dtype, shape};
    return;
  }
  if (is_dry_) argument.wrong_kind(value, "an array");

  const auto* retyped = nb::isinstance<Reinterpreted>(value) ? nb::inst_ptr<Reinterpreted>(value) : nullptr;
  import_array(argument, retyped ? nb::handle(retyped->array) : value, writes, view);
  if (retyped) reinterpret(argument, view, retyped->dtype);
}

AnyOutput Call::array(const char* name, nb::handle value, bool writes) {
  AnyOutput view;
  read_array(name, value, writes, view);
  return view;
}

bool Call::is_capturing() const {
  bool capturing = false;
  if (!on_cpu() && !is_dry_) require(compiled::is_capturing(cuda_, capturing));
  return capturing;
}

nb::handle Call::unless_capturing(const char* name, nb::handle value) const {
  if (!nb::isinstance<Frozen>(value)) return value;
  const Frozen& frozen = nb::cast<const Frozen&>(value);
  if (is_capturing()) Argument{function_, name}.wrong_value(frozen.complaint);
  return frozen.value;
}

void Call::read_values(const char* name, nb::handle value, detail::Array& view) {
  if (value.is_none()) return;
  const Argument argument{function_, name};
  const nb::handle plain = unless_capturing(name, value);
  if (plain.is(value) || device_of(argument, plain) != kCpu) {
    read_array(name, plain, false, view);
    if (view && !on_cpu() && !is_dry_ && waits_and_checks()) download(name, view);
    return;
  }

  Imported list = import_by_capsule(argument, plain, {});
  kept_alive_.push_back(std::move(list.capsule));
  view = list.view;
  if (view.empty()) return;
  if (!on_cpu() && !is_dry_) {
    const size_t bytes = size_t(detail::count_of(view.shape)) * detail::size_of(view.dtype);
    view.data = scratch(bytes);
    require(compiled::copy_bytes(view.data, list.view.data, bytes, cuda_));
  }
  if (!on_cpu() || is_dry_) mirrors_.push_back({view, list.view, {}});
}

void Call::download(const char* name, const detail::Array& array) {
  require(detail::check_layout(name, array));
  if (array.empty()) return;
  const detail::Extent extent(array);
  const size_t bytes = size_t(extent.last - extent.first + 1);
  Mirror mirror{array, array, std::vector<int64_t>(detail::ceil_div(bytes, sizeof(int64_t)))};
  char* storage = reinterpret_cast<char*>(mirror.storage.data());
  mirror.on_host.data = storage + (reinterpret_cast<intptr_t>(array.data) - extent.first);
  require(compiled::copy_bytes(storage, reinterpret_cast<void*>(extent.first), bytes, cuda_));
  require(compiled::wait_for(cuda_));
  mirrors_.push_back(std::move(mirror));
}

detail::Array Call::mirror_of(const detail::Array& array) const {
  for (const Mirror& mirror : mirrors_) {
    if (array && detail::same_elements(mirror.original, array)) return mirror.on_host;
  }
  return {};
}

void* Call::scratch(size_t bytes) {
  if (allocate_.is_none()) {
    void*& memory = own_scratch_.emplace_back();
    require(compiled::allocate(memory, bytes, cuda_));
    return memory;
  }
  kept_alive_.push_back(allocate_(first_, bytes));
  return array("scratch memory", nb::handle(kept_alive_.back()), true).data;
}

Workspace Call::workspace(size_t bytes) {
  workspace_bytes_ = bytes;
  return {bytes == 0 || is_dry_ ? nullptr : scratch(bytes), bytes};
}

}  // namespace surekern::binding
