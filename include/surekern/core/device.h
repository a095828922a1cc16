// Where a call runs.
#pragma once

#include "surekern/core/config.h"

struct CUstream_st;

namespace surekern {

/// The calling thread and, if the program is built with OpenMP, others up to `threads` in all.
/// 0 is OpenMP's default.
struct Cpu {
  int threads = 0;
};

/// A `cudaStream_t` of the current device. The call returns without waiting for it.
struct Cuda {
  CUstream_st* stream = nullptr;
};

/// Scratch memory on the call's device: 16-byte aligned, with any contents, and not used by another call
/// until this one has finished.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

namespace detail {

/// What launch plans need to know of a GPU and of the code that was built for it.
struct GpuFacts {
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int64_t l2_bytes = 0;
  bool has_clusters = false;
  /// Hopper's attention kernels can run. Only `gpu_facts` finds this out.
  bool has_wgmma = false;
};

/// Of compute capabilities 8.6, 8.9 and 12.0. Every kernel has a variant that fits.
inline constexpr int kLeastSharedBytes = 99 << 10;

inline constexpr int64_t kMaxGridBlocks = 0x7fffffff;

}  // namespace detail
}  // namespace surekern
