// Shared memory addresses, and copies into shared memory that need no registers.
#pragma once

#include <cuda_runtime.h>

#include "surekern/core/config.h"

namespace surekern::detail {

SUREKERN_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

/// Starts a copy of 16 aligned bytes from global memory.
SUREKERN_DEVICE void start_copy(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

/// Reads nothing, and writes zeros, unless `reads`.
SUREKERN_DEVICE void start_copy(uint32_t shared, const void* global, bool reads) {
  asm volatile(
      "{\n.reg .pred skips;\nsetp.eq.b32 skips, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, skips;\n}" ::"r"(shared),
      "l"(global), "r"(int(reads))
      : "memory");
}

/// Waits for this thread's copies; other threads see them after a barrier.
SUREKERN_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace surekern::detail
