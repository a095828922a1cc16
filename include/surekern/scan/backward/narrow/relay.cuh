// Neighbouring blocks add their shares of dB and dC to one sum, in a fixed order. A share for each block
// would take twice the memory of x.
//
// Blocks are numbered as they start, so a block waits only for one that is running. The first count hands out
// the numbers, and each block has another for the chunks that it has added.
#pragma once

#include "surekern/cuda/launch.cuh"

namespace surekern::detail::scan {

/// One thread of the block calls each function.
struct Relay {
  /// The block before has the one before it.
  int* own_count;
  bool is_first, is_last;

  static SUREKERN_DEVICE int take_number(int* counts) { return atomicAdd(counts, 1); }

  /// Until the block before has added that many chunks. A barrier must follow.
  SUREKERN_DEVICE void wait_for(int chunks) const {
    for (int seen = is_first ? chunks : 0; seen < chunks;)
      asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(own_count - 1) : "memory");
  }

  /// After a barrier.
  SUREKERN_DEVICE void pass_on(int chunks) const {
    if (!is_last)
      asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(own_count), "r"(chunks) : "memory");
  }
};

}  // namespace surekern::detail::scan
