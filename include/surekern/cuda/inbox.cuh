// Values that the blocks of a cluster send each other, time after time.
//
// They are stored straight into the receiver's shared memory, which takes one trip between multiprocessors. A
// cluster barrier and a remote read take three.
#pragma once

#include "surekern/cuda/cluster.cuh"
#include "surekern/cuda/pipeline.cuh"

namespace surekern::detail {

/// A shared variable, for clusters of two or more. Rounds use its two sets of slots in turn. A set is written
/// again only by a block that has all of the next round, so a block must have read one round before it
/// starts sending the next. No block may end before all have the last.
template <int kSlots>
class Inbox {
 public:
  /// By the whole cluster, before the first round.
  SUREKERN_DEVICE void open([[maybe_unused]] const Cluster& cluster) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) landed_[0].init(1), landed_[1].init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    cluster.sync();  // every block has started, and has its barriers
#endif
  }

  SUREKERN_DEVICE void send([[maybe_unused]] unsigned round, [[maybe_unused]] int block,
                            [[maybe_unused]] int slot, [[maybe_unused]] float value) {
#if __CUDA_ARCH__ >= 900
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                     Cluster::address_in(block, &slots_[round % 2][slot])),
                 "f"(value), "r"(Cluster::address_in(block, &landed_[round % 2]))
                 : "memory");
#endif
  }

  /// By the whole block. Returns the slots once `count` values have landed in them.
  SUREKERN_DEVICE const float* receive(unsigned round, [[maybe_unused]] int count) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) landed_[round % 2].arrive_expecting(count * int(sizeof(float)));
    landed_[round % 2].wait_for_cluster(round / 2 % 2);
#endif
    return slots_[round % 2];
  }

 private:
  alignas(16) float slots_[2][kSlots];
  Barrier landed_[2];
};

}  // namespace surekern::detail
