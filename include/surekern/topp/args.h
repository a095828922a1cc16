// The arguments of sampling, their checks, and the form in which kernels get them.
#pragma once

#include "surekern/core/checks.h"
#include "surekern/core/strided.h"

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
};

template <class T = void>
struct FilteredProbsArgs : FilterArgs<T> {
  AnyOutput out;  ///< The shape of the logits; float32.
};

namespace detail {

inline constexpr int64_t kMaxVocabulary = 1 << 30;
inline constexpr const char* kSampleName = "sample";
inline constexpr const char* kFilteredProbsName = "filtered_probs";

SUREKERN_HOST_DEVICE bool is_temperature(float value) { return value >= 0 && value < kInfinity; }
SUREKERN_HOST_DEVICE bool is_probability(float value) { return value >= 0 && value <= 1; }

/// Calls `visit(name, setting, accepts, range)` for each real setting.
template <class T, class Visit>
Status for_each_real_setting(const FilterArgs<T>& args, Visit visit) {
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

template <class T>
Status check_filters(const FilterArgs<T>& args, bool on_cpu) {
  const Array& logits = args.logits;
  SUREKERN_TRY(check_given("logits", logits));
  SUREKERN_TRY(check_float("logits", logits));
  SUREKERN_TRY(check_axes("logits", logits, logits.rank() >= 1, "(..., vocabulary)"));
  if (logits.shape.back() > kMaxVocabulary) {
    return wrong_value("logits has shape ", logits.shape, ", but the largest vocabulary is ", kMaxVocabulary);
  }
  SUREKERN_TRY(check_integer("top_k", args.top_k.array));
  SUREKERN_TRY(check_one_a_row("top_k", args.top_k.array, logits));
  return for_each_real_setting(
      args, [&](const char* name, const auto& setting, auto accepts, const char* range) {
        if (!setting.array) {
          return accepts(setting.number) ? Status{}
                                         : wrong_value(name, " is ", setting.number, ", but must be ", range);
        }
        if (!(on_cpu && setting.array.dtype == DType::float64))
          SUREKERN_TRY(check_float(name, setting.array));
        return check_one_a_row(name, setting.array, logits);
      });
}

template <class T>
Status check_shapes(const SampleArgs<T>& args, bool on_cpu) {
  SUREKERN_TRY(check_filters(args, on_cpu));
  if (!args.seed.given) return wrong_value("seed is missing, but a number or one a row is needed");
  const auto check_counter = [&](const char* name, const Array& counter) -> Status {
    if (counter.dtype != DType::uint64) SUREKERN_TRY(check_integer(name, counter));
    return check_one_a_row(name, counter, args.logits);
  };
  SUREKERN_TRY(check_counter("seed", args.seed.array));
  SUREKERN_TRY(check_counter("step", args.step.array));
  SUREKERN_TRY(check_given("out", args.out));
  SUREKERN_TRY(check_integer("out", args.out));
  return check_shape("out", args.out, without_last(args.logits.shape), "the shape of the rows");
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

/// One row's settings.
struct RowSettings {
  float temperature, top_p, min_p;
  int64_t top_k;
  uint64_t seed, step, stream;

  SUREKERN_HOST_DEVICE bool valid() const {
    return is_temperature(temperature) && is_probability(top_p) && is_probability(min_p);
  }
};

struct SamplingProblem {
  enum { kLogits, kOut, kTemperature, kTopK, kTopP, kMinP, kSeed, kStep, kArrays };
  using Offsets = Rows<kArrays>::Offsets;

  Rows<kArrays> rows;
  /// For the logits and the probabilities, the stride is that of the vocabulary.
  Strided<1> arrays[kArrays];
  /// The settings that are not arrays.
  RowSettings numbers;
  int32_t vocabulary;
  bool one_seed;
  /// Tokens, or else probabilities.
  bool draws;

  SUREKERN_HOST_DEVICE RowSettings settings(int64_t row, const Offsets& offsets) const {
    const auto real = [&](int array, float number) {
      return arrays[array] ? load_float(arrays[array].data, arrays[array].dtype, offsets.of[array]) : number;
    };
    const auto integer = [&](int array, int64_t number) {
      return arrays[array] ? load_integer(arrays[array].data, arrays[array].dtype, offsets.of[array])
                           : number;
    };
    return {real(kTemperature, numbers.temperature),
            real(kTopP, numbers.top_p),
            real(kMinP, numbers.min_p),
            integer(kTopK, numbers.top_k),
            uint64_t(integer(kSeed, int64_t(numbers.seed))),
            uint64_t(integer(kStep, int64_t(numbers.step))),
            uint64_t(one_seed ? row : 0)};
  }

  template <class T>
  SUREKERN_HOST_DEVICE T* row(int array, const Offsets& offsets) const {
    return static_cast<T*>(arrays[array].data) + offsets.of[array];
  }

  SUREKERN_HOST_DEVICE void store_token(const Offsets& offsets, int32_t token) const {
    if (arrays[kOut].dtype == DType::int32) {
      *row<int32_t>(kOut, offsets) = token;
    } else {
      *row<int64_t>(kOut, offsets) = token;
    }
  }
};

/// A setting's strides along the leading axes of the logits.
inline Dims strides_over(const Dims& rows, const Array& setting) {
  if (!setting || count_of(setting.shape) == 1) return {};
  return setting.shape == rows ? setting.strides : row_major_strides(rows, setting.strides[0]);
}

template <class T, class Run>
Status run_sampling(const FilterArgs<T>& args, const PerRow<uint64_t>& seed, const PerRow<uint64_t>& step,
                    const Array& out, bool on_cpu, Run run) {
  const Array &temperature = args.temperature.array, &top_k = args.top_k.array, &top_p = args.top_p.array,
              &min_p = args.min_p.array;
  SUREKERN_TRY(check_memory({{"logits", args.logits},
                             {"temperature", temperature},
                             {"top_k", top_k},
                             {"top_p", top_p},
                             {"min_p", min_p},
                             {"seed", seed.array},
                             {"step", step.array}},
                            {{"out", out}}));
  if (on_cpu) SUREKERN_TRY(check_values(args, already_on_host));
  if (out.empty()) return {};

  const Dims rows = without_last(args.logits.shape);
  const Dims strides[] = {strides_over(rows, temperature), strides_over(rows, top_k),
                          strides_over(rows, top_p),       strides_over(rows, min_p),
                          strides_over(rows, seed.array),  strides_over(rows, step.array)};
  using Column = Strided<1>;
  const SamplingProblem problem{{rows,
                                 {&args.logits.strides, &out.strides, strides, strides + 1, strides + 2,
                                  strides + 3, strides + 4, strides + 5}},
                                {Column(args.logits), Column(out), Column(temperature), Column(top_k),
                                 Column(top_p), Column(min_p), Column(seed.array), Column(step.array)},
                                {args.temperature.number, args.top_p.number, args.min_p.number,
                                 args.top_k.number, seed.number, step.number, 0},
                                int32_t(args.logits.shape.back()),
                                count_of(seed.array.shape) == 1,
                                seed.given};
  return dispatch_float<T>(args.logits.dtype, [&](auto type) { return run(problem, type); });
}

/// Checks the arguments and, unless there is nothing to write, calls `run(problem, Type<Element>{})`.
template <class T, class Run>
Status run_checked(const SampleArgs<T>& args, bool on_cpu, Run run) {
  SUREKERN_TRY(named(kSampleName, check_shapes(args, on_cpu)));
  return named(kSampleName, run_sampling(args, args.seed, args.step, args.out, on_cpu, run));
}

template <class T, class Run>
Status run_checked(const FilteredProbsArgs<T>& args, bool on_cpu, Run run) {
  SUREKERN_TRY(named(kFilteredProbsName, check_shapes(args, on_cpu)));
  return named(kFilteredProbsName, run_sampling(args, {}, {}, args.out, on_cpu, run));
}

}  // namespace detail
}  // namespace surekern
