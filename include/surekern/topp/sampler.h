// The arguments of a sampler's two calls, setting up slots and drawing for them, and their checks.
#pragma once

#include <algorithm>
#include <vector>

#include "surekern/topp/args.h"

namespace surekern {

/// Each setting is one number, or an array with one value for each of `slots`. All are in host memory,
/// wherever the state is, and may be freed when the call returns.
struct SetupArgs {
  SamplerState state;
  AnyInput slots;  ///< (count), int32 or int64; distinct.
  PerRow<float> temperature = 1.0f;
  PerRow<int64_t> top_k = 0;
  PerRow<float> top_p = 1.0f;
  PerRow<float> min_p = 0.0f;
  /// Required. With one seed for all, `slots[i]` gets the stream of `sample`'s row i.
  PerRow<uint64_t> seed;
  PerRow<uint64_t> step = 0;
  /// After each token, top_p returns to its first value if the token is `top_p_reset_id`. Otherwise it
  /// becomes max(top_p * top_p_decay, min(top_p_min, its first value)).
  PerRow<float> top_p_decay = 1.0f;
  PerRow<float> top_p_min = 1e-6f;
  PerRow<int64_t> top_p_reset_id = -1;
};

template <class T = void>
struct SampleSlotsArgs {
  SamplerState state;
  View<const T> logits;  ///< (..., vocabulary)
  /// Optional: each row's slot, none twice. Negative is padding, which gives token -1. By default, row i has
  /// slot i.
  AnyInput slots;
  AnyOutput out;       ///< The leading axes of the logits; int32 or int64.
  AnyOutput logprobs;  ///< Optional: the same shape; float32.
  Logprobs logprobs_kind = Logprobs::raw;
};

namespace detail::topp {

inline constexpr Function kSetupSlots{"Sampler.setup"};
inline constexpr Function kSampleSlots{"Sampler.sample"};

template <class Visit>
void for_each_field(const SetupArgs& args, Function, Visit visit) {
  visit(integers("slots"), args.slots);
  visit(updated("state"), args.state);
  for_each_filter(args, visit);
  visit(input("seed"), args.seed);
  visit(input("step"), args.step);
  visit(input("top_p_decay"), args.top_p_decay);
  visit(input("top_p_min"), args.top_p_min);
  visit(input("top_p_reset_id"), args.top_p_reset_id);
}

template <class T, class Visit>
void for_each_field(const SampleSlotsArgs<T>& args, Function, Visit visit) {
  visit(input("logits"), args.logits);
  visit(updated("state"), args.state);
  visit(integers("slots"), args.slots);
  for_each_field_of_draws(args, visit);
}

inline Status check_state(const SamplerState& state) {
  bool is_whole = state.slots > 0;
  for_each_array_of_state(state, [&](const char*, const void* array) { is_whole &= array != nullptr; });
  return is_whole ? Status{} : wrong_value("state has no slots, or a null array");
}

/// `slots` is in host memory. If `is_set` is given, it is too, and negative slots are padding.
inline Status check_slots(const Array& slots, int64_t count, const uint8_t* is_set) {
  std::vector<int64_t> used;
  const auto in_range = [&](int64_t slot) {
    if (slot >= 0) used.push_back(slot);
    return slot < count && (slot >= 0 || is_set);
  };
  SUREKERN_TRY(check_each<int64_t>("slots", slots, in_range, is_set ? "at most " : "from 0 to ", count - 1));
  const auto was_set_up = [&](int64_t slot) { return !is_set || slot < 0 || is_set[slot]; };
  SUREKERN_TRY(check_each<int64_t>("slots", slots, was_set_up, "a slot that has been set up"));
  std::sort(used.begin(), used.end());
  const auto twice = std::adjacent_find(used.begin(), used.end());
  return twice == used.end() ? Status{} : wrong_value("slots holds ", *twice, " twice, but they must differ");
}

/// One slot's new settings, small enough to travel as a kernel's parameter.
struct SlotSetup {
  int64_t slot, top_k, top_p_reset_id;
  uint64_t seed, step;
  float temperature, top_p, min_p, top_p_decay, top_p_min;
  uint32_t stream;

  SUREKERN_HOST_DEVICE void store(const SamplerState& state) const {
    state.seed[slot] = seed;
    state.step[slot] = step;
    state.stream[slot] = stream;
    state.top_k[slot] = top_k;
    state.top_p_reset_id[slot] = top_p_reset_id;
    state.temperature[slot] = temperature;
    state.min_p[slot] = min_p;
    state.top_p[slot] = state.initial_top_p[slot] = top_p;
    state.top_p_decay[slot] = top_p_decay;
    state.top_p_min[slot] = top_p_min;
    state.is_set[slot] = 1;
  }
};

template <class Number>
Number value_for(const PerRow<Number>& setting, int64_t number) {
  if (!setting.array) return setting.number;
  const Strided<1> values(setting.array);
  if constexpr (std::is_integral_v<Number>) {
    return Number(values.integer(number));
  } else {
    return values.real(number);
  }
}

inline SlotSetup setup_of(const SetupArgs& args, int64_t number) {
  return {Strided<1>(args.slots).integer(number),
          value_for(args.top_k, number),
          value_for(args.top_p_reset_id, number),
          value_for(args.seed, number),
          value_for(args.step, number),
          value_for(args.temperature, number),
          value_for(args.top_p, number),
          value_for(args.min_p, number),
          value_for(args.top_p_decay, number),
          value_for(args.top_p_min, number),
          uint32_t(count_of(args.seed.array.shape) == 1 ? number : 0)};
}

/// As `for_each_real_setting`, with those that only a sampler has.
template <class Visit>
Status for_each_real_setup(const SetupArgs& args, Visit visit) {
  SUREKERN_TRY(for_each_real_setting(args, visit));
  SUREKERN_TRY(visit("top_p_min", args.top_p_min, is_probability, "from 0 to 1"));
  const auto is_decay = [](float value) { return value > 0 && value <= 1; };
  return visit("top_p_decay", args.top_p_decay, is_decay, "above 0 and at most 1");
}

inline Status check_shapes(const SetupArgs& args, Function) {
  SUREKERN_TRY(check_state(args.state));
  SUREKERN_TRY(check_given("slots", args.slots));
  SUREKERN_TRY(check_integer("slots", args.slots));
  SUREKERN_TRY(check_axes("slots", args.slots, args.slots.rank() == 1, "a list"));
  if (!args.seed.given) return wrong_value("seed is missing, but a number or one a slot is needed");

  const auto check_length = [&](const char* name, const Array& values) -> Status {
    if (values.rank() == 0 || values.shape == Dims{1} || values.shape == args.slots.shape) return {};
    return wrong_value(name, " has shape ", values.shape, ", but must be one number or one a slot, ",
                       args.slots.shape);
  };
  const auto check_integers = [&](const char* name, const Array& values, bool is_counter) -> Status {
    SUREKERN_TRY(is_counter ? check_counter_type(name, values) : check_integer(name, values));
    return check_length(name, values);
  };
  SUREKERN_TRY(check_integers("top_k", args.top_k.array, false));
  SUREKERN_TRY(check_integers("top_p_reset_id", args.top_p_reset_id.array, false));
  SUREKERN_TRY(check_integers("seed", args.seed.array, true));
  SUREKERN_TRY(check_integers("step", args.step.array, true));
  return for_each_real_setup(args,
                             [&](const char* name, const auto& setting, auto accepts, const char* range) {
                               SUREKERN_TRY(check_real_setting(name, setting, accepts, range));
                               return check_length(name, setting.array);
                             });
}

template <class OnHost>
Status check_values(const SetupArgs& args, Function, OnHost on_host) {
  SUREKERN_TRY(check_slots(on_host(args.slots), args.state.slots, nullptr));
  return for_each_real_setup(args,
                             [&](const char* name, const auto& setting, auto accepts, const char* range) {
                               return check_each<float>(name, on_host(setting.array), accepts, range);
                             });
}

template <class T>
Status check_shapes(const SampleSlotsArgs<T>& args, Function) {
  SUREKERN_TRY(check_state(args.state));
  SUREKERN_TRY(check_logits(args.logits));
  SUREKERN_TRY(check_integer("slots", args.slots));
  const Dims rows = without_last(args.logits.shape);
  if (args.slots && args.slots.shape != Dims{count_of(rows)}) {
    SUREKERN_TRY(check_shape("slots", args.slots, rows, "the shape of the rows"));
  }
  if (!args.slots && count_of(rows) > args.state.slots) {
    return wrong_value("logits has shape ", args.logits.shape, ", but there are only ", args.state.slots,
                       " slots");
  }
  return check_draws(args.logits, args.out, args.logprobs);
}

/// `slots` and `is_set` are in host memory.
template <class T>
Status check_drawing_slots(const SampleSlotsArgs<T>& args, const Array& slots, const uint8_t* is_set) {
  if (args.slots) return check_slots(slots, args.state.slots, is_set);
  for (int64_t row = 0; row < count_of(args.out.shape); ++row) {
    if (!is_set[row]) return wrong_value("row ", row, " has slot ", row, ", but that has not been set up");
  }
  return {};
}

/// The state is where the logits are.
template <class T, class OnHost>
Status check_values(const SampleSlotsArgs<T>& args, Function, OnHost on_host) {
  return on_host(args.logits) ? check_drawing_slots(args, args.slots, args.state.is_set) : Status{};
}

template <class T, class Device, class Run>
Status run_checked(const SampleSlotsArgs<T>& args, Device device, Run run) {
  return if_accepted(args, kSampleSlots, device, [&] {
    SamplingProblem problem{};
    SamplingProblem::Sources arrays{};
    arrays[SamplingProblem::kLogits] = &args.logits;
    arrays[SamplingProblem::kIndices] = &args.slots;
    take_draws(args, problem, arrays);
    problem.state = args.state;
    return run_on_rows<T>(problem, arrays, run);
  });
}

}  // namespace detail::topp
}  // namespace surekern
