// The arguments of the selective scan, and their checks.
#pragma once

#include "surekern/scan/args.h"

namespace surekern {

/// `T` is the type of x, as for NormArgs. The arrays that are not of `T` have any float type.
template <class T>
struct SelectiveInputs {
  View<const T> x;     ///< (batch, L, H, P), P from 1 to 256
  AnyInput dt;         ///< (batch, L, H)
  AnyInput A;          ///< (H), as in Mamba-2; or (H, N), as in Mamba-1, whose channels are heads with P = 1
  View<const T> B, C;  ///< (batch, L, G, N), N from 1 to 256. Head h takes group h / (H / G).
  AnyInput D;          ///< Optional: (H) or (H, P)
  View<const T> gate;  ///< Optional: x's shape
  AnyInput dt_bias;    ///< Optional: (H)
  bool dt_softplus = false;
  float dt_min = -detail::kInfinity, dt_max = detail::kInfinity;
};

template <class T = void>
struct SelectiveScanArgs : SelectiveInputs<T>, ScanSequences<T> {
  /// Optional, if A is (H): (batch, L), bool. Where it is true, the token's decay is 0.
  AnyInput resets;
};

template <class T = void>
struct SelectiveUpdateArgs : SelectiveInputs<T>, ScanSteps<T> {};

namespace detail::scan {

struct SelectiveFunction : Function {};

inline constexpr SelectiveFunction kSelectiveScan{{"selective_scan"}};
inline constexpr SelectiveFunction kSelectiveStateUpdate{{"selective_state_update"}};

/// An update has none.
template <class Args, class = void>
inline constexpr bool kTakesResets = false;
template <class Args>
inline constexpr bool kTakesResets<Args, std::void_t<decltype(Args::resets)>> = true;

template <class Args, class Visit>
void for_each_field(const Args& args, SelectiveFunction, Visit visit) {
  visit(input("x"), args.x);
  visit(input("dt"), args.dt);
  visit(input("A"), args.A);
  visit(input("B"), args.B);
  visit(input("C"), args.C);
  visit(input("D"), args.D);
  visit(input("gate"), args.gate);
  visit(input("dt_bias"), args.dt_bias);
  visit(input("dt_softplus"), args.dt_softplus);
  visit(input("dt_limit[0]").or_none(), args.dt_min);
  visit(input("dt_limit[1]").or_none(), args.dt_max);
  if constexpr (kTakesResets<Args>) visit(input("resets"), args.resets);
  for_each_shared_field(args, args.x, visit);
}

template <class Args>
Sequences sequences_of(const Args& args, SelectiveFunction) {
  return {args, "x", args.x};
}

/// (H), or (H, `size`), whose name is `axis`.
inline Status check_by_head(const char* name, const Array& array, int64_t heads, const char* axis,
                            int64_t size) {
  SUREKERN_TRY(check_float(name, array));
  if (!array || array.shape == Dims{heads} || array.shape == Dims{heads, size}) return {};
  return wrong_value(name, " has shape ", array.shape, ", but must be (H,) or (H, ", axis, "), here ",
                     Dims{heads}, " or ", Dims{heads, size});
}

inline Status check_resets(const Sequences& call, const Array& resets, const Array& A) {
  SUREKERN_TRY(check_type("resets", resets, resets.dtype == DType::boolean, "bool"));
  SUREKERN_TRY(check_shape("resets", resets, call.for_each_token(), "one flag for each token"));
  if (!resets || A.rank() == 1) return {};
  return wrong_value("resets needs an A of shape (H,), but A has shape ", A.shape, "; use cu_seqlens");
}

template <class Args>
Status check_shapes(const Args& args, SelectiveFunction function) {
  const Sequences call = sequences_of(args, function);
  SUREKERN_TRY(check_tokens(call));
  SUREKERN_TRY(check_given("dt", args.dt));
  SUREKERN_TRY(check_one_a_token_and_head(call, "dt", args.dt));
  SUREKERN_TRY(check_keys(call, "B", args.B, "C", args.C));
  const int64_t head_size = args.x.shape.back(), state_size = args.B.shape.back();
  SUREKERN_TRY(check_given("A", args.A));
  SUREKERN_TRY(check_by_head("A", args.A, call.heads(), "N", state_size));
  SUREKERN_TRY(check_by_head("D", args.D, call.heads(), "P", head_size));
  SUREKERN_TRY(check_same_type("gate", args.gate, "x", args.x));
  SUREKERN_TRY(check_shape("gate", args.gate, args.x.shape, "x's shape"));
  SUREKERN_TRY(check_float("dt_bias", args.dt_bias));
  SUREKERN_TRY(check_shape("dt_bias", args.dt_bias, {call.heads()}, "one number for each head"));
  if (!(args.dt_min <= args.dt_max))
    return wrong_value("dt_limit is (", args.dt_min, ", ", args.dt_max, "), but must be in order");
  if constexpr (kTakesResets<Args>) SUREKERN_TRY(check_resets(call, args.resets, args.A));
  return check_states_and_out(call, head_size, state_size);
}

/// Calls `body` with the problem's rule as a constant.
template <class Body>
Status dispatch_rule(const ScanProblem& problem, SelectiveFunction, Body body) {
  if (problem.rule == Rule::by_entry) return body(std::integral_constant<Rule, Rule::by_entry>{});
  return body(std::integral_constant<Rule, Rule::selective>{});
}

/// As (head, column).
inline Strided<2> by_head(const Array& array) {
  Strided<2> strided(array);
  if (array.rank() == 1) std::swap(strided.strides[0], strided.strides[1]);
  return strided;
}

template <class Args>
ScanProblem describe_problem(const Args& args, SelectiveFunction function) {
  const Sequences call = sequences_of(args, function);
  ScanProblem problem = describe_sequences(call, args.C, args.B);
  problem.rule = args.A.rank() == 2 ? Rule::by_entry : Rule::selective;
  problem.gate = call.by_token<4>(args.gate);
  problem.step = call.by_token<3>(args.dt);
  problem.A = by_head(args.A);
  problem.D = by_head(args.D);
  problem.dt_bias = Strided<1>(args.dt_bias);
  if constexpr (kTakesResets<Args>) {
    problem.resets = Strided<2>(args.resets);
    problem.has_resets = bool(args.resets);
  }
  problem.softplus = args.dt_softplus;
  problem.dt_min = args.dt_min;
  problem.dt_max = args.dt_max;
  return problem;
}

}  // namespace detail::scan

/// Depends on shapes and options, never on addresses, strides or contents.
template <class T>
size_t workspace_bytes(const SelectiveScanArgs<T>& args, Cuda) {
  return detail::scan::gpu_workspace_bytes(args, detail::scan::kSelectiveScan);
}

}  // namespace surekern
