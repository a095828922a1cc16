// What the module needs of CUDA, declared without CUDA's headers.
#pragma once

#include <string>
#include <vector>

#include "surekern/core/device.h"
#include "surekern/core/status.h"

struct CUevent_st;

namespace surekern::compiled {

/// For tests: see `detail::acts_as_smallest_gpu`.
void act_as_smallest_gpu(bool acts);

struct GpuDescription {
  std::string name;
  int major, minor;
};

/// Empty without a driver.
std::vector<GpuDescription> visible_gpus();

/// Makes `device` current, and tells which one was.
Status switch_device(int device, int& previous);
Status is_capturing(Cuda cuda, bool& capturing);
Status stream_id(Cuda cuda, uint64_t& id);
Status wait_for(Cuda cuda);
Status wait_for_device();

/// In either direction. Host memory may be freed as soon as this returns.
Status copy_bytes(void* to, const void* from, size_t bytes, Cuda cuda);

/// Stream-ordered memory, for arrays whose framework has no allocator that we know.
Status allocate(void*& memory, size_t bytes, Cuda cuda);
void release(void* memory, Cuda cuda);

/// Memory that belongs to no stream. Both wait for the device, and leave a capture in progress alone.
Status allocate_zeros(void*& memory, size_t bytes);
Status release_when_idle(void* memory);

/// A point in a stream. Until it is recorded, nothing waits for it.
class Event {
 public:
  Event() = default;
  Event(const Event&) = delete;
  ~Event();

  Status record(Cuda cuda);
  /// Makes a stream wait for it.
  Status hold_back(Cuda cuda) const;

 private:
  CUevent_st* event_ = nullptr;
};

}  // namespace surekern::compiled
