// The settings that a sampler keeps for each running request.
#pragma once

#include "surekern/core/config.h"

namespace surekern {

/// One entry a slot in each array, on the device that samples. The caller owns the memory. `is_set` starts as
/// zeros, and the rest is filled by `setup_slots`.
struct SamplerState {
  int64_t slots = 0;
  uint64_t *seed = nullptr, *step = nullptr;
  int64_t *top_k = nullptr, *top_p_reset_id = nullptr;
  float *temperature = nullptr, *min_p = nullptr;
  float *top_p = nullptr, *initial_top_p = nullptr, *top_p_decay = nullptr, *top_p_min = nullptr;
  uint8_t* is_set = nullptr;
  /// Which of a seed's streams of random numbers.
  uint32_t* stream = nullptr;

  static size_t bytes(int64_t slots) { return size_t(slots) * (4 * 8 + 7 * 4 + 1); }

  /// Lays the arrays out in `bytes(slots)` of zeroed memory, aligned to 8.
  static SamplerState in(void* memory, int64_t slots) {
    uint64_t* const counters = static_cast<uint64_t*>(memory);
    int64_t* const integers = reinterpret_cast<int64_t*>(counters + 2 * slots);
    float* const reals = reinterpret_cast<float*>(integers + 2 * slots);
    return {slots,
            counters,
            counters + slots,
            integers,
            integers + slots,
            reals,
            reals + slots,
            reals + 2 * slots,
            reals + 3 * slots,
            reals + 4 * slots,
            reals + 5 * slots,
            reinterpret_cast<uint8_t*>(reals + 7 * slots),
            reinterpret_cast<uint32_t*>(reals + 6 * slots)};
  }
};

}  // namespace surekern
