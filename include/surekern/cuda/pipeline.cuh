// Barriers between the warps of a Hopper kernel that load tiles and those that use them.
#pragma once

#include "surekern/cuda/shared.cuh"

namespace surekern::detail {

/// An mbarrier. A phase ends when all arrivals have come, and all expected bytes have landed.
class Barrier {
 public:
  SUREKERN_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  SUREKERN_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  SUREKERN_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Until a phase with this parity has ended. On a fresh barrier, parity 1 passes at once.
  SUREKERN_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred done;\n"
        "RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra RETRY;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  SUREKERN_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

/// A place in a ring of `kStages` slots. The producer and each consumer have their own.
template <int kStages>
struct Cursor {
  uint32_t stage = 0, lap = 0;

  SUREKERN_DEVICE void advance() {
    if (++stage < kStages) return;
    stage = 0;
    lap ^= 1;
  }
};

/// The barriers of slots that a producer fills and consumers empty in turn.
template <int kStages>
class Ring {
 public:
  SUREKERN_DEVICE void init(int producer_arrivals, int consumer_arrivals) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(producer_arrivals);
      empty_[stage].init(consumer_arrivals);
    }
  }

  SUREKERN_DEVICE void wait_until_empty(Cursor<kStages> at) { empty_[at.stage].wait(at.lap ^ 1); }
  SUREKERN_DEVICE Barrier& full(Cursor<kStages> at) { return full_[at.stage]; }
  SUREKERN_DEVICE void wait_until_full(Cursor<kStages> at) { full(at).wait(at.lap); }
  SUREKERN_DEVICE void release(Cursor<kStages> at) { empty_[at.stage].arrive(); }

 private:
  Barrier full_[kStages], empty_[kStages];
};

/// Named barriers: `threads` counts those that wait and those that only arrive. Number 0 is __syncthreads'.
SUREKERN_DEVICE void wait_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

SUREKERN_DEVICE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// Orders this thread's writes to shared memory before later accesses by TMA and the tensor cores.
SUREKERN_DEVICE void publish_to_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Each is called by a whole warpgroup.
template <int kRegisters>
SUREKERN_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
SUREKERN_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace surekern::detail
