// The arguments of sampling, and their checks.
#pragma once

#include "surekern/core/checks.h"
#include "surekern/topp/problem.h"

namespace surekern {

/// Each setting is one number, or an array with the leading axes of the logits, flat or not.
/// `T` is the type of the logits, as for NormArgs.
template <class T = void>
struct FilterArgs {
  View<const T> logits;              ///< (..., vocabulary)
  PerRow<float> temperature = 1.0f;  ///< Finite and at least 0; 0 is greedy.
  PerRow<int64_t> top_k = 0;         ///< 0 or less drops nothing.
  PerRow<float> top_p = 1.0f;        ///< From 0 to 1; 0 is greedy.
  PerRow<float> min_p = 0.0f;        ///< From 0 to 1.
};

template <class T = void>
struct SampleArgs : FilterArgs<T> {
  PerRow<uint64_t> seed;      ///< Required. With one seed for all rows, each row gets a stream of its own.
  PerRow<uint64_t> step = 0;  ///< Change this or the seed from call to call.
  AnyOutput out;              ///< The leading axes of the logits; int32 or int64.
  AnyOutput logprobs;         ///< Optional: the same shape; float32.
  Logprobs logprobs_kind = Logprobs::raw;
};

template <class T = void>
struct FilteredProbsArgs : FilterArgs<T> {
  AnyOutput out;  ///< The shape of the logits; float32.
};

namespace detail {

inline constexpr int64_t kMaxVocabulary = 1 << 30;
inline constexpr const char* kSampleName = "sample";
inline constexpr const char* kFilteredProbsName = "filtered_probs";

/// Calls `visit(name, setting, accepts, range)` for each real setting.
template <class Args, class Visit>
Status for_each_real_setting(const Args& args, Visit visit) {
  SUREKERN_TRY(visit("temperature", args.temperature, is_temperature, "finite and at least 0"));
  SUREKERN_TRY(visit("top_p", args.top_p, is_probability, "from 0 to 1"));
  return visit("min_p", args.min_p, is_probability, "from 0 to 1");
}

inline Status check_one_a_row(const char* name, const Array& setting, const Array& logits) {
  if (!setting) return {};
  const Dims rows = without_last(logits.shape);
  const bool one_for_all = setting.rank() == 0 || setting.shape == Dims{1};
  if (one_for_all || setting.shape == rows || setting.shape == Dims{count_of(rows)}) return {};
  return wrong_value(name, " has shape ", setting.shape, ", but must be one number or one a row, ", rows);
}

inline Status check_logits(const Array& logits) {
  SUREKERN_TRY(check_given("logits", logits));
  SUREKERN_TRY(check_float("logits", logits));
  SUREKERN_TRY(check_axes("logits", logits, logits.rank() >= 1, "(..., vocabulary)"));
  if (logits.shape.back() <= kMaxVocabulary) return {};
  return wrong_value("logits has shape ", logits.shape, ", but the largest vocabulary is ", kMaxVocabulary);
}

inline Status check_counter_type(const char* name, const Array& counter) {
  return counter.dtype == DType::uint64 ? Status{} : check_integer(name, counter);
}

/// A number's range, or an array's type.
template <class Accepts>
Status check_real_setting(const char* name, const PerRow<float>& setting, Accepts accepts, const char* range,
                          bool on_cpu) {
  if (setting.array)
    return on_cpu && setting.array.dtype == DType::float64 ? Status{} : check_float(name, setting.array);
  return accepts(setting.number) ? Status{}
                                 : wrong_value(name, " is ", setting.number, ", but must be ", range);
}

template <class T>
Status check_filters(const FilterArgs<T>& args, bool on_cpu) {
  SUREKERN_TRY(check_logits(args.logits));
  SUREKERN_TRY(check_integer("top_k", args.top_k.array));
  SUREKERN_TRY(check_one_a_row("top_k", args.top_k.array, args.logits));
  return for_each_real_setting(args,
                               [&](const char* name, const auto& setting, auto accepts, const char* range) {
                                 SUREKERN_TRY(check_real_setting(name, setting, accepts, range, on_cpu));
                                 return check_one_a_row(name, setting.array, args.logits);
                               });
}

inline Status check_draws(const Array& logits, const Array& out, const Array& logprobs) {
  const Dims rows = without_last(logits.shape);
  SUREKERN_TRY(check_given("out", out));
  SUREKERN_TRY(check_integer("out", out));
  SUREKERN_TRY(check_shape("out", out, rows, "the shape of the rows"));
  SUREKERN_TRY(check_type("logprobs", logprobs, logprobs.dtype == DType::float32, "float32"));
  return check_shape("logprobs", logprobs, rows, "the shape of the rows");
}

template <class T>
Status check_shapes(const SampleArgs<T>& args, bool on_cpu) {
  SUREKERN_TRY(check_filters(args, on_cpu));
  if (!args.seed.given) return wrong_value("seed is missing, but a number or one a row is needed");
  const auto check_counter = [&](const char* name, const Array& counter) -> Status {
    SUREKERN_TRY(check_counter_type(name, counter));
    return check_one_a_row(name, counter, args.logits);
  };
  SUREKERN_TRY(check_counter("seed", args.seed.array));
  SUREKERN_TRY(check_counter("step", args.step.array));
  return check_draws(args.logits, args.out, args.logprobs);
}

template <class T>
Status check_shapes(const FilteredProbsArgs<T>& args, bool on_cpu) {
  SUREKERN_TRY(check_filters(args, on_cpu));
  SUREKERN_TRY(check_given("out", args.out));
  SUREKERN_TRY(check_type("out", args.out, args.out.dtype == DType::float32, "float32"));
  return check_shape("out", args.out, args.logits.shape, "the shape of the logits");
}

template <class T, class OnHost>
Status check_values(const FilterArgs<T>& args, OnHost on_host) {
  return for_each_real_setting(args,
                               [&](const char* name, const auto& setting, auto accepts, const char* range) {
                                 return check_each<float>(name, on_host(setting.array), accepts, range);
                               });
}

/// A setting's strides along the leading axes of the logits.
inline Dims strides_over(const Dims& rows, const Array& setting) {
  if (!setting || count_of(setting.shape) == 1) return {};
  return setting.shape == rows ? setting.strides : row_major_strides(rows, setting.strides[0]);
}

/// A problem with its rows and arrays, which come in its own order, and nothing else.
inline SamplingProblem describe_rows(const Array* const (&arrays)[SamplingProblem::kArrays]) {
  const Array& logits = *arrays[SamplingProblem::kLogits];
  const Dims rows = without_last(logits.shape);
  SamplingProblem problem{};
  Dims strides[SamplingProblem::kArrays];
  const Dims* all_strides[SamplingProblem::kArrays];
  for (int array = 0; array < SamplingProblem::kArrays; ++array) {
    strides[array] =
        array < SamplingProblem::kSlots ? arrays[array]->strides : strides_over(rows, *arrays[array]);
    all_strides[array] = &strides[array];
    problem.arrays[array] = Strided<1>(*arrays[array]);
  }
  problem.rows = {rows, all_strides};
  problem.vocabulary = int32_t(logits.shape.back());
  return problem;
}

/// For probabilities, `draw` has only `out`.
template <class T, class Run>
Status run_sampling(const FilterArgs<T>& args, const SampleArgs<T>& draw, bool on_cpu, Run run) {
  const Array &temperature = args.temperature.array, &top_k = args.top_k.array, &top_p = args.top_p.array,
              &min_p = args.min_p.array, &seed = draw.seed.array, &step = draw.step.array, no_slots;
  SUREKERN_TRY(check_memory({{"logits", args.logits},
                             {"temperature", temperature},
                             {"top_k", top_k},
                             {"top_p", top_p},
                             {"min_p", min_p},
                             {"seed", seed},
                             {"step", step}},
                            {{"out", draw.out}, {"logprobs", draw.logprobs}}));
  if (on_cpu) SUREKERN_TRY(check_values(args, if_on_host<Cpu>));
  if (draw.out.empty()) return {};

  SamplingProblem problem = describe_rows({&args.logits, &draw.out, &draw.logprobs, &no_slots, &temperature,
                                           &top_k, &top_p, &min_p, &seed, &step});
  problem.numbers = {args.temperature.number,
                     args.top_p.number,
                     args.min_p.number,
                     args.top_k.number,
                     draw.seed.number,
                     draw.step.number,
                     0,
                     0};
  problem.one_seed = count_of(seed.shape) == 1;
  problem.logprobs = draw.logprobs_kind;
  return dispatch_float<T>(args.logits.dtype, [&](auto type) { return run(problem, type); });
}

/// Checks the arguments and, unless there is nothing to write, calls `run(problem, Type<Element>{})`.
template <class T, class Run>
Status run_checked(const SampleArgs<T>& args, bool on_cpu, Run run) {
  SUREKERN_TRY(named(kSampleName, check_shapes(args, on_cpu)));
  return named(kSampleName, run_sampling(args, args, on_cpu, run));
}

template <class T, class Run>
Status run_checked(const FilteredProbsArgs<T>& args, bool on_cpu, Run run) {
  SUREKERN_TRY(named(kFilteredProbsName, check_shapes(args, on_cpu)));
  SampleArgs<T> draw;
  draw.out = args.out;
  return named(kFilteredProbsName, run_sampling(args, draw, on_cpu, run));
}

}  // namespace detail
}  // namespace surekern
