// The arguments of top_logprobs and token_logprobs, and their checks.
#pragma once

#include "surekern/topp/args.h"

namespace surekern {

/// `T` is the type of the logits, as for NormArgs. A row with a NaN, or with only -inf, gives -1 and NaN.
template <class T = void>
struct TopLogprobsArgs {
  View<const T> logits;  ///< (..., vocabulary)
  int64_t n = 0;         ///< Up to 512, and to the vocabulary's size.
  AnyOutput ids;         ///< (..., n); int32 or int64.
  AnyOutput logprobs;    ///< (..., n); float32.
};

template <class T = void>
struct TokenLogprobsArgs {
  View<const T> logits;  ///< (..., vocabulary)
  AnyInput tokens;       ///< The leading axes of the logits. A negative id is padding, and gives NaN and -1.
  AnyOutput logprobs;    ///< The same shape; float32.
  AnyOutput ranks;       ///< The same shape; int32 or int64. The highest token has rank 1.
};

namespace detail::topp {

/// On a GPU, each has a thread.
inline constexpr int kMostTopLogprobs = 512;

inline constexpr Function kTopLogprobs{"top_logprobs"};
inline constexpr Function kTokenLogprobs{"token_logprobs"};

template <class T, class Visit>
void for_each_field(const TopLogprobsArgs<T>& args, Function, Visit visit) {
  visit(input("logits"), args.logits);
  visit(input("n"), args.n);
  visit(output("ids"), args.ids);
  visit(output("logprobs"), args.logprobs);
}

template <class T, class Visit>
void for_each_field(const TokenLogprobsArgs<T>& args, Function, Visit visit) {
  visit(input("logits"), args.logits);
  visit(integers("tokens"), args.tokens);
  visit(output("logprobs"), args.logprobs);
  visit(output("ranks"), args.ranks);
}

template <class T>
Status check_shapes(const TopLogprobsArgs<T>& args, Function) {
  SUREKERN_TRY(check_logits(args.logits));
  if (args.n < 0 || args.n > kMostTopLogprobs)
    return wrong_value("n is ", args.n, ", but must be from 0 to ", kMostTopLogprobs);
  if (args.n > args.logits.shape.back())
    return wrong_value("logits has shape ", args.logits.shape, ", but n is ", args.n,
                       ", more than the vocabulary");
  const Dims shape = with_last(without_last(args.logits.shape), args.n);
  SUREKERN_TRY(check_integer_result("ids", args.ids, shape, "the shape of n for each row"));
  return check_float32_result("logprobs", args.logprobs, shape, "the shape of n for each row");
}

template <class T>
Status check_shapes(const TokenLogprobsArgs<T>& args, Function) {
  SUREKERN_TRY(check_logits(args.logits));
  const Dims rows = without_last(args.logits.shape);
  SUREKERN_TRY(check_given("tokens", args.tokens));
  SUREKERN_TRY(check_integer("tokens", args.tokens));
  SUREKERN_TRY(check_shape("tokens", args.tokens, rows, "the shape of the rows"));
  SUREKERN_TRY(check_float32_result("logprobs", args.logprobs, rows, "the shape of the rows"));
  return check_integer_result("ranks", args.ranks, rows, "the shape of the rows");
}

template <class T, class OnHost>
Status check_values(const TopLogprobsArgs<T>&, Function, OnHost) {
  return {};
}

template <class T, class OnHost>
Status check_values(const TokenLogprobsArgs<T>& args, Function, OnHost on_host) {
  return check_each_id("tokens", on_host(args.tokens), args.logits.shape.back());
}

/// Of the logits as they are given.
inline SamplingProblem unfiltered_problem() {
  SamplingProblem problem{};
  problem.numbers.temperature = problem.numbers.top_p = 1;
  return problem;
}

template <class T, class Device, class Run>
Status run_checked(const TopLogprobsArgs<T>& args, Device device, Run run) {
  return if_accepted(args, kTopLogprobs, device, [&] {
    SamplingProblem problem = unfiltered_problem();
    problem.numbers.top_k = args.n;
    return args.n == 0 ? Status{} : run_on_rows<T>(problem, {&args.logits, &args.ids, &args.logprobs}, run);
  });
}

template <class T, class Device, class Run>
Status run_checked(const TokenLogprobsArgs<T>& args, Device device, Run run) {
  return if_accepted(args, kTokenLogprobs, device, [&] {
    SamplingProblem problem = unfiltered_problem();
    SamplingProblem::Sources arrays{&args.logits};
    arrays[SamplingProblem::kIndices] = &args.tokens;
    arrays[SamplingProblem::kLogprobs] = &args.logprobs;
    arrays[SamplingProblem::kOut] = &args.ranks;
    return run_on_rows<T>(problem, arrays, run);
  });
}

}  // namespace detail::topp
}  // namespace surekern
