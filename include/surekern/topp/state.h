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

  static size_t bytes(int64_t slots);
  /// Lays the arrays out in `bytes(slots)` of zeroed memory, aligned to 8.
  static SamplerState in(void* memory, int64_t slots);
};

namespace detail::topp {

/// Calls `visit(name, pointer)` for each, the widest first, so that all are aligned when laid end to end.
template <class State, class Visit>
void for_each_array_of_state(State& state, Visit visit) {
  visit("seed", state.seed);
  visit("step", state.step);
  visit("top_k", state.top_k);
  visit("top_p_reset_id", state.top_p_reset_id);
  visit("temperature", state.temperature);
  visit("min_p", state.min_p);
  visit("top_p", state.top_p);
  visit("initial_top_p", state.initial_top_p);
  visit("top_p_decay", state.top_p_decay);
  visit("top_p_min", state.top_p_min);
  visit("stream", state.stream);
  visit("is_set", state.is_set);
}

}  // namespace detail::topp

inline size_t SamplerState::bytes(int64_t slots) {
  const SamplerState state;
  size_t of_a_slot = 0;
  detail::topp::for_each_array_of_state(state, [&](const char*, auto* array) { of_a_slot += sizeof *array; });
  return size_t(slots) * of_a_slot;
}

inline SamplerState SamplerState::in(void* memory, int64_t slots) {
  SamplerState state;
  state.slots = slots;
  detail::topp::for_each_array_of_state(state, [&](const char*, auto*& array) {
    array = static_cast<decltype(+array)>(memory);
    memory = array + slots;
  });
  return state;
}

}  // namespace surekern
