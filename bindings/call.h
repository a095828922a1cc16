// One call from Python: its arguments' conversion, its device and stream, and its scratch memory.
//
// Every operation is bound as `name(stream, allocate, *inputs, *outputs)`, in the order of its description
// in Python, and returns the bytes of scratch that it needs.
//   stream     a CUDA stream's handle, or None for the one that the first array's framework reports
//   allocate   `allocate(first array, bytes)` returns scratch as an array; None uses CUDA's own allocator
#pragma once

#include <optional>
#include <vector>

#include "backends.h"
#include "caster.h"
#include "cuda/runtime.h"

namespace surekern::binding {

/// An array without data. A call made of these checks shapes, sizes its scratch and runs nothing.
struct Spec {
  std::vector<int64_t> shape;
  DType dtype;
  bool on_gpu;
};

/// A value that a CUDA graph could not update: a list, as a host array, or a fresh seed.
struct Frozen {
  nb::object value;
  /// Follows the argument's name in the error for a call under capture.
  std::string complaint;
};

class Call {
 public:
  Call(const char* function, nb::handle stream, nb::handle allocate)
      : function_(function), given_stream_(stream), allocate_(allocate) {}
  Call(const Call&) = delete;
  ~Call();

  /// The first input decides the device. None is an absent array.
  AnyInput input(const char* name, nb::handle value) { return import(name, value, false); }
  AnyOutput output(const char* name, nb::handle value) { return import(name, value, true); }

  /// A result of the forward call, which its backward pass only reads.
  AnyOutput saved(const char* name, nb::handle value) { return import(name, value, false); }

  /// An array, or a list that is copied to the device.
  AnyInput values(const char* name, nb::handle value);

  /// A number, or what `values` takes. None leaves the setting out, if it is `optional`.
  template <class Number>
  PerRow<Number> per_row(const char* name, nb::handle value, bool optional = false) {
    if (optional && value.is_none()) return {};
    if (value.is_none()) Argument{function_, name}.wrong_kind(value, "a number, a list or an array");
    const nb::handle plain = unless_capturing(name, value);
    if (!PyLong_Check(plain.ptr()) && !PyFloat_Check(plain.ptr())) return values(name, value);
    if constexpr (std::is_floating_point_v<Number>) {
      return real(name, plain);
    } else {
      return Number(integer(name, plain, std::is_unsigned_v<Number>));
    }
  }

  float real(const char* name, nb::handle value) const;
  std::optional<float> optional_real(const char* name, nb::handle value) const;
  std::optional<int64_t> optional_integer(const char* name, nb::handle value) const;
  bool flag(const char* name, nb::handle value) const;

  /// For a call without an array to decide the device.
  void run_on(const char* name, DeviceNumber device) { settle_device({function_, name}, device, nullptr); }

  bool on_cpu() const { return device_ == kCpu; }
  DeviceNumber device() const { return device_; }
  Cuda cuda() const { return cuda_; }
  bool is_dry() const { return is_dry_; }
  bool is_capturing() const;

  void require(const Status& status) const { binding::require(function_, status); }

  /// If the call has no data or holds values on the host, which the entry point cannot see.
  template <class Args, class... Facts>
  void check_shapes_early(const Args& args, Facts... facts) const {
    if (checks_early()) require(detail::check_shapes(args, facts...));
  }

  /// And the values that are in host memory.
  template <class Args, class... Facts>
  void check_early(const Args& args, Facts... facts) const {
    check_shapes_early(args, facts...);
    if (checks_early())
      require(detail::check_values(args, [this](const detail::Array& array) { return mirror_of(array); }));
  }

  /// What `values` returned, in host memory if it is there, or else an absent array.
  detail::Array mirror_of(const detail::Array& array) const;

  template <class Args>
  void add_workspace(Args& args) {
    args.workspace = workspace(on_cpu() ? workspace_bytes(args, Cpu{}) : workspace_bytes(args, Cuda{}));
  }

  /// `entry` picks the function from either device's table.
  template <class Args, class Entry>
  size_t run(const Args& args, Entry entry) {
    if (is_dry_) return workspace_bytes_;
    if (on_cpu()) {
      raise_if_failed([&] {
        const nb::gil_scoped_release released;
        return entry(backends().cpu)(args, Cpu{thread_count()});
      }());
    } else {
      raise_if_failed(entry(backends().cuda)(args, cuda_));
      if (waits_and_checks()) require(compiled::wait_for(cuda_));
    }
    return workspace_bytes_;
  }

 private:
  /// The contents of a small array of the call, in host memory.
  struct Mirror {
    detail::Array original;
    detail::Array on_host;
    std::vector<int64_t> storage;
  };

  static void raise_if_failed(const Status& status) {
    if (!status) raise(status);
  }

  AnyOutput import(const char* name, nb::handle value, bool writes);
  Imported import_array(Argument argument, nb::handle array);
  void settle_device(Argument argument, DeviceNumber device, const DLPackExchangeAPI* table);
  uint64_t integer(const char* name, nb::handle value, bool wraps) const;
  nb::handle unless_capturing(const char* name, nb::handle value) const;
  bool checks_early() const { return is_dry_ || !mirrors_.empty(); }
  bool waits_and_checks() const { return backends().checks_gpu_values && !is_capturing(); }
  void* scratch(size_t bytes);
  Workspace workspace(size_t bytes);
  void download(const char* name, const detail::Array& array);

  const char* function_;
  nb::handle given_stream_, allocate_;
  nb::handle first_;
  const char* first_name_ = nullptr;
  const DLPackExchangeAPI* first_table_ = nullptr;
  DeviceNumber device_ = kCpu, previous_device_ = kCpu;
  Cuda cuda_;
  bool is_dry_ = false;
  size_t workspace_bytes_ = 0;
  std::vector<nb::object> kept_alive_;
  std::vector<void*> own_scratch_;
  std::vector<Mirror> mirrors_;
};

}  // namespace surekern::binding
