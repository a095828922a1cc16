// Thread block clusters. Before sm_90, a cluster is one block.
#pragma once

#include "surekern/cuda/shared.cuh"

namespace surekern::detail {

/// For a one-dimensional grid.
struct Cluster {
  int blocks;
  int rank;  ///< Only if `blocks` is a power of two.

  SUREKERN_DEVICE explicit Cluster(int size) : blocks(size), rank(int(blockIdx.x) & (size - 1)) {}

  /// Also lets every block read what the others have written to their own shared memory.
  SUREKERN_DEVICE void sync() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) {
      __syncwarp();
#if CUDART_VERSION >= 12080  // A plain arrival would also wait for global memory.
      asm volatile(
          "fence.release.sync_restrict::shared::cta.cluster;\n"
          "barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::
              : "memory");
#else
      asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
#endif
      return;
    }
#endif
    __syncthreads();
  }

  /// For any number of blocks. Read afresh, so that it holds no register.
  static SUREKERN_DEVICE unsigned fresh_rank() {
    unsigned number = 0;
#if __CUDA_ARCH__ >= 900
    asm volatile("mov.u32 %0, %%cluster_ctarank;" : "=r"(number));
#endif
    return number;
  }

  /// Of another block's copy of a shared variable. Needs sm_90.
  static SUREKERN_DEVICE uint32_t address_in(int block, const void* own) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
    return address;
  }

  /// Another block's copy of a shared variable. That block must have started, and must not have ended.
  template <class T>
  SUREKERN_DEVICE T read([[maybe_unused]] int block, const T& own) const {
#if __CUDA_ARCH__ >= 900
    const uint32_t address = address_in(block, &own);
    if constexpr (sizeof(T) == 4) {
      uint32_t word;
      asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
      return bit_cast<T>(word);
    } else {
      struct {
        uint64_t of[sizeof(T) / 8];
      } words;
#pragma unroll
      for (int i = 0; i < int(sizeof(T)) / 8; ++i) {
        asm volatile("ld.shared::cluster.b64 %0, [%1];"
                     : "=l"(words.of[i])
                     : "r"(address + 8 * i)
                     : "memory");
      }
      return bit_cast<T>(words);
    }
#else
    return own;
#endif
  }
};

}  // namespace surekern::detail
