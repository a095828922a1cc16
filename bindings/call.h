// One call from Python: its arrays, its device and stream, and its scratch memory.
#pragma once

#include <optional>
#include <vector>

#include "backends.h"
#include "caster.h"
#include "cuda/runtime.h"
#include "numbers.h"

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

  /// The first decides the device. None leaves `view` absent, as it must be at first.
  void read_array(const char* name, nb::handle value, bool writes, detail::Array& view);
  AnyOutput array(const char* name, nb::handle value, bool writes);
  /// An array, or a list that is copied to the device.
  void read_values(const char* name, nb::handle value, detail::Array& view);
  /// What a `Frozen` holds, or any other value itself.
  nb::handle unless_capturing(const char* name, nb::handle value) const;

  /// For a call without an array to decide the device.
  void run_on(const char* name, DeviceNumber device) { settle_device({function_, name}, device, nullptr); }

  bool on_cpu() const { return device_ == kCpu; }
  DeviceNumber device() const { return device_; }
  Cuda cuda() const { return cuda_; }
  bool is_dry() const { return is_dry_; }
  bool is_capturing() const;

  void require(const Status& status) const { binding::require(function_, status); }

  bool has_mirrors() const { return !mirrors_.empty(); }
  /// What `read_values` read, in host memory if it is there, or else an absent array.
  detail::Array mirror_of(const detail::Array& array) const;

  Workspace workspace(size_t bytes);

  /// Returns the bytes of its workspace.
  template <class Args>
  size_t run(const compiled::Entry<Args>& entry, const Args& args) {
    if (!entry.cpu) require(detail::wrong_value("this build leaves out its family; unset SUREKERN_FAMILIES"));
    if (is_dry_) return workspace_bytes_;
    if (on_cpu()) {
      raise_if_failed([&] {
        const nb::gil_scoped_release released;
        return entry.cpu(args, Cpu{thread_count()});
      }());
    } else {
      raise_if_failed(entry.cuda(args, cuda_));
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

  void import_array(Argument argument, nb::handle array, bool writes, detail::Array& view);
  void settle_device(Argument argument, DeviceNumber device, const DLPackExchangeAPI* table);
  bool waits_and_checks() const { return backends().checks_gpu_values && !is_capturing(); }
  void* scratch(size_t bytes);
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
