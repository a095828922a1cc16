// Hints for the L2 cache. None changes a result.
#pragma once

#include <cuda_runtime.h>

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/read_ahead.h"

namespace surekern::detail {

/// A policy for data that is read once, so that it does not push other data out.
SUREKERN_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

SUREKERN_DEVICE uint64_t evict_normally() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

SUREKERN_DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

/// Whole, aligned chunks of 16 bytes. Does nothing before Hopper.
SUREKERN_DEVICE void prefetch_to_l2([[maybe_unused]] const void* global, [[maybe_unused]] int bytes,
                                    [[maybe_unused]] uint64_t policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(__cvta_generic_to_global(global)),
      "r"(bytes), "l"(policy));
#endif
}

/// The block's share. Does nothing before Hopper.
SUREKERN_DEVICE void read_ahead([[maybe_unused]] const ReadAhead& plan) {
#if __CUDA_ARCH__ >= 900
  const unsigned block = fresh_block_number();
  if (block < plan.blocks && (fresh_thread_number() | threadIdx.y) == 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(plan.address(block)), "r"(plan.bytes));
#endif
}

}  // namespace surekern::detail
