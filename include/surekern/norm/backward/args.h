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

namespace detail {

inline constexpr NormKind kRmsNormBackward{"rms_norm_backward", false, false, false};
inline constexpr NormKind kLayerNormBackward{"layer_norm_backward", true, false, false};
inline constexpr NormKind kAddRmsNormBackward{"add_rms_norm_backward", false, true, false};
inline constexpr NormKind kAddLayerNormBackward{"add_layer_norm_backward", true, true, false};
inline constexpr NormKind kGatedRmsNormBackward{"gated_rms_norm_backward", false, false, true};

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
Status check_shapes(const NormBackwardArgs<T>& args, NormKind kind) {
  if (args.out_scale.given) return wrong_value("out_scale is given, but a float8 result has no gradient");
  if (kind.adds) {
    SUREKERN_TRY(check_given("residual_out", args.residual_out));
    SUREKERN_TRY(check_given("grad_out", args.grad_out));
    SUREKERN_TRY(check_shape("grad_out", args.grad_out, args.residual_out.shape, "residual_out's"));
  } else {
    SUREKERN_TRY(check_given("x", args.x));
    SUREKERN_TRY(check_gradient("grad_out", args.grad_out, "x", args.x));
  }
  SUREKERN_TRY(check_shapes(forward_of(args, kind.adds), kind));
  SUREKERN_TRY(check_gradient("grad_x", args.grad_x, "grad_out", args.grad_out));
  SUREKERN_TRY(check_optional_gradient("grad_residual_out", args.grad_residual_out, "residual_out",
                                       args.residual_out));
  SUREKERN_TRY(
      check_optional_gradient("grad_residual", args.grad_residual, "residual_out", args.residual_out));
  if (args.gate || args.grad_gate)
    SUREKERN_TRY(check_gradient("grad_gate", args.grad_gate, "gate", args.gate));
  SUREKERN_TRY(check_optional_gradient("grad_weight", args.grad_weight, "weight", args.weight));
  return check_optional_gradient("grad_bias", args.grad_bias, "bias", args.bias);
}

template <class T>
NormGradientProblem describe_gradients(const NormBackwardArgs<T>& args, NormKind kind) {
  return {{forward_of(args, kind.adds), kind, either(kind.adds, args.residual_out, args.x),
           either(kind.gates, args.gate, args.grad_residual_out), args.grad_out, args.grad_x,
           either(kind.gates, args.grad_gate, args.grad_residual)},
          Strided<1>(args.grad_weight),
          Strided<1>(args.grad_bias)};
}

}  // namespace detail

template <class T>
size_t workspace_bytes(const NormBackwardArgs<T>&, Cpu) {
  return 0;
}

/// Depends on shapes and options, never on addresses, strides or contents.
template <class T>
size_t workspace_bytes(const NormBackwardArgs<T>& args, Cuda) {
  const detail::NormKind kind{"", false, bool(args.residual_out), bool(args.gate)};
  if (!detail::check_shapes(args, kind)) return 0;  // the call will say what is wrong
  return detail::scratch_bytes(detail::describe_gradients(args, kind));
}

namespace detail {

/// Checks the arguments and, unless they have no columns, calls `run(problem, Type<Element>{})`.
template <class T, class Device, class Run>
Status run_checked(const NormBackwardArgs<T>& args, NormKind kind, Device, Run run) {
  const auto check_and_run = [&]() -> Status {
    SUREKERN_TRY(check_shapes(args, kind));
    SUREKERN_TRY(
        check_memory({{kind.adds ? "residual_out" : "x", either(kind.adds, args.residual_out, args.x)},
                      {"gate", args.gate},
                      {"weight", args.weight},
                      {"grad_out", args.grad_out},
                      {"grad_residual_out", args.grad_residual_out}},
                     {{"grad_x", args.grad_x},
                      {"grad_residual", args.grad_residual},
                      {"grad_gate", args.grad_gate},
                      {"grad_weight", args.grad_weight},
                      {"grad_bias", args.grad_bias}}));
    if (args.grad_out.shape.back() == 0) return {};
    const NormGradientProblem problem = describe_gradients(args, kind);
    if (std::is_same_v<Device, Cuda>) SUREKERN_TRY(check_workspace(args.workspace, scratch_bytes(problem)));
    return dispatch_float<T>(args.grad_out.dtype, [&](auto type) { return run(problem, type); });
  };
  return named(kind.name, check_and_run());
}

}  // namespace detail
}  // namespace surekern
