// The arguments of the gated delta rule, and their checks.
#pragma once

#include "surekern/scan/args.h"

namespace surekern {

/// `T` is the type of q, k and v, as for NormArgs.
template <class T>
struct DeltaInputs {
  View<const T> q, k;          ///< (batch, L, Hk, K), K from 1 to 256. Head h takes h / (H / Hk).
  View<const T> v;             ///< (batch, L, H, V), V from 1 to 256
  AnyInput g;                  ///< Optional: (batch, L, H), any float type. -inf forgets everything.
  AnyInput beta;               ///< (batch, L, H), any float type
  std::optional<float> scale;  ///< By default 1 / sqrt(K).
  bool l2_norm = false;        ///< First multiplies q and k by rsqrt(sum of squares + 1e-6).
};

template <class T = void>
struct DeltaRuleArgs : DeltaInputs<T>, ScanSequences<T> {};

template <class T = void>
struct DeltaUpdateArgs : DeltaInputs<T>, ScanSteps<T> {};

namespace detail::scan {

struct DeltaFunction : Function {};

inline constexpr DeltaFunction kGatedDeltaRule{{"gated_delta_rule"}};
inline constexpr DeltaFunction kGatedDeltaUpdate{{"gated_delta_update"}};

template <class Args, class Visit>
void for_each_field(const Args& args, DeltaFunction, Visit visit) {
  visit(input("q"), args.q);
  visit(input("k"), args.k);
  visit(input("v"), args.v);
  visit(input("g"), args.g);
  visit(input("beta"), args.beta);
  visit(input("scale").or_none(), args.scale);
  visit(input("l2_norm"), args.l2_norm);
  for_each_shared_field(args, args.v, visit);
}

template <class Args>
Sequences sequences_of(const Args& args, DeltaFunction) {
  return {args, "v", args.v};
}

template <class Args>
Status check_shapes(const Args& args, DeltaFunction function) {
  const Sequences call = sequences_of(args, function);
  SUREKERN_TRY(check_float("q", args.q));
  SUREKERN_TRY(check_tokens(call));
  SUREKERN_TRY(check_keys(call, "q", args.q, "k", args.k));
  SUREKERN_TRY(check_one_a_token_and_head(call, "g", args.g));
  SUREKERN_TRY(check_given("beta", args.beta));
  SUREKERN_TRY(check_one_a_token_and_head(call, "beta", args.beta));
  SUREKERN_TRY(check_finite("scale", args.scale.value_or(1)));
  return check_states_and_out(call, args.k.shape.back(), args.v.shape.back());
}

template <class Body>
Status dispatch_rule(const ScanProblem&, DeltaFunction, Body body) {
  return body(std::integral_constant<Rule, Rule::delta>{});
}

template <class Args>
ScanProblem describe_problem(const Args& args, DeltaFunction function) {
  const Sequences call = sequences_of(args, function);
  ScanProblem problem = describe_sequences(call, args.q, args.k);
  problem.rule = Rule::delta;
  problem.step = call.by_token<3>(args.g);
  problem.beta = call.by_token<3>(args.beta);
  problem.scale = args.scale.value_or(float(1 / std::sqrt(double(problem.state_size))));
  problem.l2_norm = args.l2_norm;
  for (Strided<4>* state : {&problem.state, &problem.state_out})
    std::swap(state->strides[2], state->strides[3]);
  return problem;
}

}  // namespace detail::scan

/// Depends on shapes and options, never on addresses, strides or contents.
template <class T>
size_t workspace_bytes(const DeltaRuleArgs<T>& args, Cuda) {
  return detail::scan::gpu_workspace_bytes(args, detail::scan::kGatedDeltaRule);
}

}  // namespace surekern
