// The arguments of the scans' backward passes, and their checks.
#pragma once

#include "surekern/scan/backward/tuning.h"
#include "surekern/scan/delta/args.h"
#include "surekern/scan/selective/args.h"

namespace surekern {

/// Each gradient has the shape and type of what it is the gradient of. Of the forward call's arguments,
/// `out`, `state_out` and `batch_invariant` are not used, and `state` must still be the old one. The
/// workspace is another size than the forward call's.
template <class T>
struct ScanGradients {
  View<const T> grad_out;
  AnyInput grad_state_out;  ///< Optional. Float32, or of the type of `grad_out`.
  AnyOutput grad_state;     ///< Optional.
};

template <class T = void>
struct SelectiveScanBackwardArgs : SelectiveScanArgs<T>, ScanGradients<T> {
  SelectiveScanBackwardArgs() = default;
  explicit SelectiveScanBackwardArgs(const SelectiveScanArgs<T>& forward) : SelectiveScanArgs<T>(forward) {}

  View<T> grad_x, grad_B, grad_C;
  AnyOutput grad_dt;
  View<T> grad_gate;                       ///< Optional.
  AnyOutput grad_A, grad_D, grad_dt_bias;  ///< Optional.
};

template <class T = void>
struct DeltaRuleBackwardArgs : DeltaRuleArgs<T>, ScanGradients<T> {
  DeltaRuleBackwardArgs() = default;
  explicit DeltaRuleBackwardArgs(const DeltaRuleArgs<T>& forward) : DeltaRuleArgs<T>(forward) {}

  View<T> grad_q, grad_k, grad_v;
  AnyOutput grad_beta;
  AnyOutput grad_g;  ///< Optional.
};

namespace detail::scan {

template <class Forward>
struct BackwardFunction : Function {
  Forward forward;
};

inline constexpr BackwardFunction<SelectiveFunction> kSelectiveScanBackward{{"selective_scan_backward"},
                                                                            kSelectiveScan};
inline constexpr BackwardFunction<DeltaFunction> kGatedDeltaRuleBackward{{"gated_delta_rule_backward"},
                                                                         kGatedDeltaRule};

template <class T>
SelectiveScanArgs<T> forward_of(const SelectiveScanBackwardArgs<T>& args) {
  return args;
}

template <class T>
DeltaRuleArgs<T> forward_of(const DeltaRuleBackwardArgs<T>& args) {
  return args;
}

template <class Args, class Forward, class Visit>
void for_each_common_field(const Args& args, Forward forward, Visit visit) {
  for_each_field(args, forward, [&](Field field, const auto& member) {
    const bool is_workspace = std::is_same_v<decltype(member), const Workspace&>;
    visit(is_workspace ? field : field.in_backward_pass(), member);
  });
  visit(input("grad_out"), args.grad_out);
  visit(input("grad_state_out"), args.grad_state_out);
}

template <class T, class Visit>
void for_each_field(const SelectiveScanBackwardArgs<T>& args, BackwardFunction<SelectiveFunction> function,
                    Visit visit) {
  for_each_common_field(args, function.forward, visit);
  visit(output("grad_x"), args.grad_x);
  visit(output("grad_dt"), args.grad_dt);
  visit(output("grad_A"), args.grad_A);
  visit(output("grad_B"), args.grad_B);
  visit(output("grad_C"), args.grad_C);
  visit(output("grad_D"), args.grad_D);
  visit(output("grad_gate"), args.grad_gate);
  visit(output("grad_dt_bias"), args.grad_dt_bias);
  visit(output("grad_state"), args.grad_state);
}

template <class T, class Visit>
void for_each_field(const DeltaRuleBackwardArgs<T>& args, BackwardFunction<DeltaFunction> function,
                    Visit visit) {
  for_each_common_field(args, function.forward, visit);
  visit(output("grad_q"), args.grad_q);
  visit(output("grad_k"), args.grad_k);
  visit(output("grad_v"), args.grad_v);
  visit(output("grad_g"), args.grad_g);
  visit(output("grad_beta"), args.grad_beta);
  visit(output("grad_state"), args.grad_state);
}

template <class T>
Status check_gradients(const SelectiveScanBackwardArgs<T>& args) {
  SUREKERN_TRY(check_like("grad_x", args.grad_x, "x", args.x));
  SUREKERN_TRY(check_like("grad_dt", args.grad_dt, "dt", args.dt));
  SUREKERN_TRY(check_like_if_given("grad_A", args.grad_A, "A", args.A));
  SUREKERN_TRY(check_like("grad_B", args.grad_B, "B", args.B));
  SUREKERN_TRY(check_like("grad_C", args.grad_C, "C", args.C));
  SUREKERN_TRY(check_like_if_given("grad_D", args.grad_D, "D", args.D));
  SUREKERN_TRY(check_like_if_given("grad_gate", args.grad_gate, "gate", args.gate));
  return check_like_if_given("grad_dt_bias", args.grad_dt_bias, "dt_bias", args.dt_bias);
}

template <class T>
Status check_gradients(const DeltaRuleBackwardArgs<T>& args) {
  SUREKERN_TRY(check_like("grad_q", args.grad_q, "q", args.q));
  SUREKERN_TRY(check_like("grad_k", args.grad_k, "k", args.k));
  SUREKERN_TRY(check_like("grad_v", args.grad_v, "v", args.v));
  SUREKERN_TRY(check_like_if_given("grad_g", args.grad_g, "g", args.g));
  return check_like("grad_beta", args.grad_beta, "beta", args.beta);
}

template <class Args, class Forward>
Status check_shapes(const Args& args, BackwardFunction<Forward> function) {
  // The forward call's results may be gone, so its inputs are checked without them.
  auto inputs = forward_of(args);
  const Sequences call = sequences_of(args, function.forward);
  static_cast<Array&>(inputs.out) = call.values;
  inputs.state_out = {};
  inputs.slots_out = {};
  SUREKERN_TRY(check_shapes(inputs, function.forward));
  SUREKERN_TRY(check_integer_a_sequence("slots_out", args.slots_out, call.count()));
  SUREKERN_TRY(check_like("grad_out", args.grad_out, call.name, call.values));
  const ScanProblem problem = describe_problem(inputs, function.forward);
  const bool is_delta = problem.rule == Rule::delta;
  SUREKERN_TRY(check_state(call, "grad_state_out", args.grad_state_out, call.slot_args().written_slots(),
                           is_delta ? problem.state_size : problem.head_size,
                           is_delta ? problem.head_size : problem.state_size));
  if (args.copies_other_rows && args.state)
    SUREKERN_TRY(check_shape("grad_state_out", args.grad_state_out, args.state.shape, "state's"));
  SUREKERN_TRY(check_like_if_given("grad_state", args.grad_state, "state", args.state));
  return check_gradients(args);
}

template <class Args, class Forward, class OnHost>
Status check_values(const Args& args, BackwardFunction<Forward> function, OnHost on_host) {
  auto forward = forward_of(args);
  static_cast<Array&>(forward.state_out) = args.grad_state_out;
  forward.state_out.data = nullptr;  // nothing is written there, so it is never in place
  return check_values(forward, function.forward, on_host);
}

template <class Args, class Forward>
GradientProblem describe_common_gradients(const Args& args, Forward function, const Array& grad_q,
                                          const Array& grad_k, const Array& grad_v) {
  auto forward = forward_of(args);
  static_cast<Array&>(forward.out) = grad_v;
  static_cast<Array&>(forward.state_out) = args.grad_state_out;
  forward.batch_invariant = false;
  GradientProblem problem{};
  static_cast<ScanProblem&>(problem) = describe_problem(forward, function);
  problem.grad_out = Strided<4>(args.grad_out);
  problem.grad_q = Strided<4>(grad_q);
  problem.grad_k = Strided<4>(grad_k);
  problem.grad_state = Strided<4>(args.grad_state);
  problem.given.state = bool(args.state);
  problem.given.grad_state_out = bool(args.grad_state_out);
  problem.given.grad_state = bool(args.grad_state);
  problem.given.slots = args.slots || args.slots_out;
  problem.given.has_state = bool(args.has_state);
  problem.copies_other_rows = args.copies_other_rows;
  if (args.copies_other_rows && args.state) problem.slots.rows_out = problem.slots.rows;
  return problem;
}

template <class T>
GradientProblem describe_gradients(const SelectiveScanBackwardArgs<T>& args) {
  GradientProblem problem =
      describe_common_gradients(args, kSelectiveScan, args.grad_C, args.grad_B, args.grad_x);
  problem.grad_gate = Strided<4>(args.grad_gate);
  problem.grad_step = Strided<3>(args.grad_dt);
  problem.grad_A = by_head(args.grad_A);
  problem.grad_D = by_head(args.grad_D);
  problem.grad_bias = by_head(args.grad_dt_bias);
  problem.given.gate = bool(args.gate);
  problem.given.column_skips = args.D.rank() == 2;
  return problem;
}

template <class T>
GradientProblem describe_gradients(const DeltaRuleBackwardArgs<T>& args) {
  GradientProblem problem =
      describe_common_gradients(args, kGatedDeltaRule, args.grad_q, args.grad_k, args.grad_v);
  problem.grad_step = Strided<3>(args.grad_g);
  problem.grad_beta = Strided<3>(args.grad_beta);
  std::swap(problem.grad_state.strides[2], problem.grad_state.strides[3]);
  return problem;
}

template <class Args, class Forward>
size_t gpu_workspace_bytes(const Args& args, BackwardFunction<Forward> function) {
  if (!check_shapes(args, function)) return 0;  // the call will say what is wrong
  return GradientParams(describe_gradients(args), nullptr).bytes;
}

}  // namespace detail::scan

/// Both depend on shapes, types and options, never on addresses, strides or contents.
template <class T>
size_t workspace_bytes(const SelectiveScanBackwardArgs<T>& args, Cuda) {
  return detail::scan::gpu_workspace_bytes(args, detail::scan::kSelectiveScanBackward);
}

template <class T>
size_t workspace_bytes(const DeltaRuleBackwardArgs<T>& args, Cuda) {
  return detail::scan::gpu_workspace_bytes(args, detail::scan::kGatedDeltaRuleBackward);
}

}  // namespace surekern
