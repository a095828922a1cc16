// The arguments of the norms' backward passes, and their checks.
#pragma once

#include "surekern/norm/backward/tuning.h"

namespace surekern {

/// The arguments of the forward call, and the gradients. Each has the shape and type of what it is the
/// gradient of. `out` is not used. The add_ forms read `residual_out`, and neither `x` nor `residual`.
template <class T = void>
struct NormBackwardArgs : NormArgs<T> {
  NormBackwardArgs() = default;
  explicit NormBackwardArgs(const NormArgs<T>& forward) : NormArgs<T>(forward) {}

  View<const T> grad_out;
  AnyInput grad_residual_out;  ///< Optional, for the add_ forms.
  View<T> grad_x;
  AnyOutput grad_residual;           ///< Optional, for the add_ forms: grad_x again, in the residual's type.
  View<T> grad_gate;                 ///< gated_rms_norm only.
  AnyOutput grad_weight, grad_bias;  ///< Optional.
  Workspace workspace;               ///< At least `workspace_bytes(args, device)`.
};

namespace detail::norm {

inline constexpr Function kRmsNormBackward{"rms_norm_backward", false, false, false};
inline constexpr Function kLayerNormBackward{"layer_norm_backward", true, false, false};
inline constexpr Function kAddRmsNormBackward{"add_rms_norm_backward", false, true, false};
inline constexpr Function kAddLayerNormBackward{"add_layer_norm_backward", true, true, false};
inline constexpr Function kGatedRmsNormBackward{"gated_rms_norm_backward", false, false, true};

template <class T, class Visit>
void for_each_field(const NormBackwardArgs<T>& args, Function function, Visit visit) {
  visit(input("grad_out"), args.grad_out);
  visit(input("grad_residual_out").only_if(function.adds), args.grad_residual_out);
  for_each_saved_field<NormArgs<T>>(args, function, visit);
  visit(output("grad_x"), args.grad_x);
  visit(output("grad_residual").only_if(function.adds), args.grad_residual);
  visit(output("grad_gate").only_if(function.gates), args.grad_gate);
  visit(output("grad_weight"), args.grad_weight);
  visit(output("grad_bias").only_if(!function.gates), args.grad_bias);
  visit(updated("workspace"), args.workspace);
}

inline const Array& either(bool is_first, const Array& first, const Array& second) {
  return is_first ? first : second;
}

/// The forward call, with arrays of the right shapes and types in the place of those that are not used.
template <class T>
NormArgs<T> forward_of(const NormBackwardArgs<T>& args, bool adds) {
  NormArgs<T> forward = args;
  if (adds) {
    forward.x = args.grad_out;
    forward.residual = args.residual_out;
  }
  static_cast<Array&>(forward.out) = args.grad_out;
  return forward;
}

template <class T>
Status check_shapes(const NormBackwardArgs<T>& args, Function function) {
  if (args.out_scale.given) return wrong_value("out_scale is given, but a float8 result has no gradient");
  if (function.adds) {
    SUREKERN_TRY(check_given("residual_out", args.residual_out));
    SUREKERN_TRY(check_given("grad_out", args.grad_out));
    SUREKERN_TRY(check_shape("grad_out", args.grad_out, args.residual_out.shape, "residual_out's"));
  } else {
    SUREKERN_TRY(check_given("x", args.x));
    SUREKERN_TRY(check_like("grad_out", args.grad_out, "x", args.x));
  }
  SUREKERN_TRY(check_shapes(forward_of(args, function.adds), function));
  SUREKERN_TRY(check_like("grad_x", args.grad_x, "grad_out", args.grad_out));
  SUREKERN_TRY(
      check_like_if_given("grad_residual_out", args.grad_residual_out, "residual_out", args.residual_out));
  SUREKERN_TRY(check_like_if_given("grad_residual", args.grad_residual, "residual_out", args.residual_out));
  if (function.gates) SUREKERN_TRY(check_like("grad_gate", args.grad_gate, "gate", args.gate));
  SUREKERN_TRY(check_like_if_given("grad_weight", args.grad_weight, "weight", args.weight));
  return check_like_if_given("grad_bias", args.grad_bias, "bias", args.bias);
}

template <class T>
NormGradientProblem describe_gradients(const NormBackwardArgs<T>& args, Function function) {
  return {{forward_of(args, function.adds), function, either(function.adds, args.residual_out, args.x),
           either(function.gates, args.gate, args.grad_residual_out), args.grad_out, args.grad_x,
           either(function.gates, args.grad_gate, args.grad_residual)},
          Strided<1>(args.grad_weight),
          Strided<1>(args.grad_bias)};
}

}  // namespace detail::norm

template <class T>
size_t workspace_bytes(const NormBackwardArgs<T>&, Cpu) {
  return 0;
}

/// Depends on shapes and options, never on addresses, strides or contents.
template <class T>
size_t workspace_bytes(const NormBackwardArgs<T>& args, Cuda) {
  const detail::norm::Function function{"", false, bool(args.residual_out), bool(args.gate)};
  if (!detail::norm::check_shapes(args, function)) return 0;  // the call will say what is wrong
  return detail::norm::scratch_bytes(detail::norm::describe_gradients(args, function));
}

namespace detail::norm {

/// Checks the arguments and, unless they have no columns, calls `run(problem, Type<Element>{})`.
template <class T, class Device, class Run>
Status run_checked(const NormBackwardArgs<T>& args, Function function, Device device, Run run) {
  return if_accepted(args, function, device, [&]() -> Status {
    if (args.grad_out.shape.back() == 0) return {};
    const NormGradientProblem problem = describe_gradients(args, function);
    if (std::is_same_v<Device, Cuda>) SUREKERN_TRY(check_workspace(args.workspace, scratch_bytes(problem)));
    return dispatch_float<T>(args.grad_out.dtype, [&](auto type) { return run(problem, type); });
  });
}

}  // namespace detail::norm
}  // namespace surekern
