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
};

inline constexpr int64_t kMaxGridBlocks = 0x7fffffff;

}  // namespace detail
}  // namespace surekern
