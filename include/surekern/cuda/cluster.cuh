// Thread block clusters. Before sm_90, a cluster is one block.
#pragma once

#include <cuda_runtime.h>

#include "surekern/core/config.h"

namespace surekern::detail {

/// For a one-dimensional grid, and a size that is a power of two.
struct Cluster {
  int blocks;
  int rank;

  SUREKERN_DEVICE explicit Cluster(int size) : blocks(size), rank(int(blockIdx.x) & (size - 1)) {}

  /// Also orders the shared memory accesses of all its blocks.
  SUREKERN_DEVICE void sync() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) {
      __syncwarp();
      asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
      return;
    }
#endif
    __syncthreads();
  }

  /// Another block's copy of a shared variable. That block must have started, and must not have ended.
  template <class T>
  SUREKERN_DEVICE T& in_block([[maybe_unused]] int block, T& own) const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) return *static_cast<T*>(__cluster_map_shared_rank(&own, block));
#endif
    return own;
  }
};

}  // namespace surekern::detail
