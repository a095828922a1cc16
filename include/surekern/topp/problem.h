// The form in which kernels get a sampling call: its rows, each row's settings, and where results go.
#pragma once

#include "surekern/topp/rows.h"
#include "surekern/topp/state.h"

namespace surekern {

/// A drawn token's log-probability under the logits as given, or in the distribution that it was drawn from.
enum class Logprobs { raw, filtered };

namespace detail::topp {

SUREKERN_HOST_DEVICE bool is_temperature(float value) { return value >= 0 && value < kInfinity; }
SUREKERN_HOST_DEVICE bool is_probability(float value) { return value >= 0 && value <= 1; }

/// One row's settings.
struct RowSettings {
  float temperature, top_p, min_p;
  int64_t top_k;
  uint64_t seed, step, stream;
  int64_t slot;  ///< In a sampler, checked.

  SUREKERN_HOST_DEVICE bool valid() const {
    return is_temperature(temperature) && is_probability(top_p) && is_probability(min_p);
  }
};

struct Draw {
  int32_t token = -1;
  float logprob = kNaN;
};

/// The arrays of every function that ranks a row.
struct SamplingArrays {
  enum {
    kLogits,
    kOutLine,  ///< Probabilities, or the highest tokens.
    kLogprobsLine,
    kLines,
    kOut = kLines,
    kLogprobs,
    kIndices,  ///< A sampler's slots, or given tokens.
    kTemperature,
    kTopK,
    kTopP,
    kMinP,
    kSeed,
    kStep,
    kArrays
  };
};

struct SamplingProblem : SamplingArrays, RowArrays<SamplingArrays::kArrays, SamplingArrays::kLines> {
  /// The settings that are not arrays.
  RowSettings numbers;
  /// If it has slots, the settings come from here instead.
  SamplerState state;
  int32_t vocabulary;
  bool one_seed;
  Logprobs logprobs;

  SUREKERN_HOST_DEVICE bool needs_kept_mass() const {
    return arrays[kLogprobs] && logprobs == Logprobs::filtered;
  }

  /// Not `valid` for a sampler's padding, or a slot that is out of range.
  SUREKERN_HOST_DEVICE RowSettings settings(int64_t row, const Offsets& offsets) const {
    if (state.slots > 0) {
      const int64_t slot = integer(kIndices, offsets, row);
      if (uint64_t(slot) >= uint64_t(state.slots)) return {kNaN, 0, 0, 0, 0, 0, 0, 0};
      const float temperature = state.temperature[slot];
      return {state.is_set[slot] ? temperature : kNaN,
              state.top_p[slot],
              state.min_p[slot],
              state.top_k[slot],
              state.seed[slot],
              state.step[slot],
              state.stream[slot],
              slot};
    }
    return {real(kTemperature, offsets, numbers.temperature),
            real(kTopP, offsets, numbers.top_p),
            real(kMinP, offsets, numbers.min_p),
            integer(kTopK, offsets, numbers.top_k),
            uint64_t(integer(kSeed, offsets, int64_t(numbers.seed))),
            uint64_t(integer(kStep, offsets, int64_t(numbers.step))),
            uint64_t(one_seed ? row : 0),
            0};
  }

  /// Also advances the row's slot, if it has one and a token was drawn.
  SUREKERN_HOST_DEVICE void store(const Offsets& offsets, const RowSettings& used, Draw draw) const {
    store_integer(arrays[kOut].data, arrays[kOut].dtype, offsets.of[kOut], draw.token);
    if (arrays[kLogprobs]) *row<float>(kLogprobs, offsets) = draw.logprob;
    if (state.slots == 0 || draw.token < 0) return;
    const int64_t slot = used.slot;
    const float initial = state.initial_top_p[slot];
    const float decayed =
        greater(used.top_p * state.top_p_decay[slot], lesser(state.top_p_min[slot], initial));
    state.top_p[slot] = draw.token == state.top_p_reset_id[slot] ? initial : decayed;
    state.step[slot] = used.step + 1;
  }
};

}  // namespace detail::topp
}  // namespace surekern
