// The arguments of process_logits, and their checks.
#pragma once

#include "surekern/core/call.h"
#include "surekern/topp/process/problem.h"

namespace surekern {

/// `T` is the type of the logits, as for NormArgs. Each setting is one number, or one a row. The other arrays
/// have one line for all the rows, or one for each, and are optional. A negative id is padding.
template <class T = void>
struct ProcessLogitsArgs {
  View<const T> logits;                                             ///< (..., vocabulary)
  AnyInput tokens;                                                  ///< The prompt, then what was generated.
  PerRow<int64_t> token_lens;                                       ///< By default all the tokens.
  PerRow<int64_t> prompt_lens;                                      ///< By default 0.
  PerRow<float> repetition_penalty = 1.0f;                          ///< Finite and over 0.
  PerRow<float> presence_penalty = 0.0f, frequency_penalty = 0.0f;  ///< Finite.
  AnyInput bias_ids, bias_values;
  AnyInput allowed;  ///< int32. Id j is bit j % 32 of word j / 32.
  AnyOutput out;     ///< The shape of the logits, and float32 or their type. May be the logits.
};

namespace detail::topp {

inline constexpr Function kProcessLogits{"process_logits"};

template <class T, class Visit>
void for_each_field(const ProcessLogitsArgs<T>& args, Function, Visit visit) {
  visit(input("logits"), args.logits);
  visit(integers("tokens"), args.tokens);
  visit(input("token_lens").or_none(), args.token_lens);
  visit(input("prompt_lens").or_none(), args.prompt_lens);
  visit(input("repetition_penalty"), args.repetition_penalty);
  visit(input("presence_penalty"), args.presence_penalty);
  visit(input("frequency_penalty"), args.frequency_penalty);
  visit(integers("bias_ids"), args.bias_ids);
  visit(reals("bias_values"), args.bias_values);
  visit(input("allowed"), args.allowed);
  visit(output("out").may_be(args.logits), args.out);
}

/// Calls `visit(name, setting, accepts, range)` for each.
template <class T, class Visit>
Status for_each_penalty(const ProcessLogitsArgs<T>& args, Visit visit) {
  SUREKERN_TRY(
      visit("repetition_penalty", args.repetition_penalty, is_repetition_penalty, "finite and over 0"));
  SUREKERN_TRY(visit("presence_penalty", args.presence_penalty, is_finite, "finite"));
  return visit("frequency_penalty", args.frequency_penalty, is_finite, "finite");
}

inline int64_t line_length(const Array& lines) { return lines ? lines.shape.back() : 0; }

inline Status check_lines(const char* name, const Array& lines, const Dims& rows) {
  if (!lines) return {};
  if (lines.rank() == 0 || !fits_rows(without_last(lines.shape), rows))
    return wrong_value(name, " has shape ", lines.shape, ", but must be one line, or one for each row, ",
                       rows);
  if (lines.shape.back() <= kMaxVocabulary) return {};
  return wrong_value(name, " has shape ", lines.shape, ", but the longest line is ", kMaxVocabulary);
}

template <class T>
Status check_shapes(const ProcessLogitsArgs<T>& args, Function) {
  SUREKERN_TRY(check_logits(args.logits));
  const Dims rows = without_last(args.logits.shape);
  SUREKERN_TRY(check_integer("tokens", args.tokens));
  SUREKERN_TRY(check_lines("tokens", args.tokens, rows));
  if (!args.tokens && (args.token_lens.given || args.prompt_lens.given))
    return wrong_value(args.token_lens.given ? "token_lens" : "prompt_lens",
                       " is given, but there are no tokens");
  SUREKERN_TRY(check_count("token_lens", args.token_lens, rows, line_length(args.tokens)));
  SUREKERN_TRY(check_count("prompt_lens", args.prompt_lens, rows, line_length(args.tokens)));
  SUREKERN_TRY(
      for_each_penalty(args, [&](const char* name, const auto& setting, auto accepts, const char* range) {
        SUREKERN_TRY(check_real_setting(name, setting, accepts, range));
        return check_one_a_row(name, setting.array, rows);
      }));
  if (args.bias_ids || args.bias_values) {
    SUREKERN_TRY(check_given("bias_ids", args.bias_ids));
    SUREKERN_TRY(check_integer("bias_ids", args.bias_ids));
    SUREKERN_TRY(check_lines("bias_ids", args.bias_ids, rows));
    SUREKERN_TRY(check_given("bias_values", args.bias_values));
    SUREKERN_TRY(check_float("bias_values", args.bias_values));
    SUREKERN_TRY(check_shape("bias_values", args.bias_values, args.bias_ids.shape, "bias_ids' shape"));
  }
  SUREKERN_TRY(check_type("allowed", args.allowed, args.allowed.dtype == DType::int32,
                          "int32, with a bit for each id"));
  SUREKERN_TRY(check_lines("allowed", args.allowed, rows));
  SUREKERN_TRY(check_given("out", args.out));
  SUREKERN_TRY(check_type("out", args.out,
                          args.out.dtype == DType::float32 || args.out.dtype == args.logits.dtype,
                          "float32, or the type of the logits"));
  return check_shape("out", args.out, args.logits.shape, "the shape of the logits");
}

template <class T>
ProcessProblem describe_problem(const ProcessLogitsArgs<T>& args) {
  ProcessProblem problem{};
  ProcessProblem::Sources arrays{&args.logits,   &args.out,         &args.tokens,
                                 &args.bias_ids, &args.bias_values, &args.allowed};
  take_setting(args.repetition_penalty, problem.numbers.repetition, arrays[ProcessProblem::kRepetition]);
  take_setting(args.presence_penalty, problem.numbers.presence, arrays[ProcessProblem::kPresence]);
  take_setting(args.frequency_penalty, problem.numbers.frequency, arrays[ProcessProblem::kFrequency]);
  take_setting(args.token_lens, problem.numbers.token_len, arrays[ProcessProblem::kTokenLens]);
  take_setting(args.prompt_lens, problem.numbers.prompt_len, arrays[ProcessProblem::kPromptLens]);
  problem.lay_out(without_last(args.logits.shape), arrays);
  problem.vocabulary = int32_t(args.logits.shape.back());
  problem.history = int32_t(line_length(args.tokens));
  problem.biases = int32_t(line_length(args.bias_ids));
  problem.words = args.allowed ? int32_t(line_length(args.allowed)) : -1;
  if (!args.token_lens.given) problem.numbers.token_len = problem.history;
  return problem;
}

/// Within the lengths. `tokens` and `lens` are in host memory.
template <class T>
Status check_histories(ProcessLogitsArgs<T> args, const Array& tokens, const Array& lens) {
  static_cast<Array&>(args.tokens) = tokens;
  static_cast<Array&>(args.token_lens.array) = lens;
  const ProcessProblem problem = describe_problem(args);
  for (int64_t row = 0; row < problem.rows.count; ++row) {
    const ProcessProblem::Offsets offsets = problem.rows.locate(row);
    const Strided<1> ids = problem.line(ProcessProblem::kTokens, offsets);
    const int64_t length = problem.integer(ProcessProblem::kTokenLens, offsets, problem.numbers.token_len);
    for (int64_t place = 0; place < length; ++place) {
      if (ids.integer(place) >= problem.vocabulary)
        return wrong_id("tokens", row, place, ids.integer(place), problem.vocabulary);
    }
  }
  return {};
}

template <class T, class OnHost>
Status check_values(const ProcessLogitsArgs<T>& args, Function, OnHost on_host) {
  SUREKERN_TRY(
      for_each_penalty(args, [&](const char* name, const auto& setting, auto accepts, const char* range) {
        return check_each<float>(name, on_host(setting.array), accepts, range);
      }));
  const Array tokens = on_host(args.tokens), lens = on_host(args.token_lens.array);
  SUREKERN_TRY(check_each_count("token_lens", lens, line_length(args.tokens)));
  SUREKERN_TRY(check_each_count("prompt_lens", on_host(args.prompt_lens.array), line_length(args.tokens)));
  SUREKERN_TRY(check_each_id("bias_ids", on_host(args.bias_ids), args.logits.shape.back()));
  return tokens && !tokens.empty() && (lens || !args.token_lens.array) ? check_histories(args, tokens, lens)
                                                                       : Status{};
}

/// Checks the arguments and, unless they are empty, calls `run(problem, Type<Element>{}, Type<Out>{})`.
template <class T, class Device, class Run>
Status run_checked(const ProcessLogitsArgs<T>& args, Device device, Run run) {
  return if_accepted(args, kProcessLogits, device, [&]() -> Status {
    if (args.logits.empty()) return {};
    const ProcessProblem problem = describe_problem(args);
    return dispatch_float<T>(args.logits.dtype, [&](auto type) {
      return dispatch_same_or_float32<typename decltype(type)::type>(
          args.out.dtype, [&](auto out) { return run(problem, type, out); });
    });
  });
}

}  // namespace detail::topp
}  // namespace surekern
