// The arguments of gated_activation and its backward pass, their checks, and the form in which kernels get
// them.
#pragma once

#include "surekern/activation/functions.h"
#include "surekern/core/call.h"

namespace surekern {

/// `T` is the type of the gate, as for NormArgs.
template <class T = void>
struct GatedActivationArgs {
  View<const T> gate;  ///< (..., width)
  View<const T> up;    ///< The gate's shape.
  GateActivation activation = GateActivation::silu;
  /// Optional: a number, or a float32 array of one element. `out` is then float8 e4m3, and gets the result
  /// divided by this, saturating.
  PerRow<float> out_scale;
  AnyOutput out;  ///< The gate's shape, and its type unless there is an out_scale. May be the gate.
};

/// The arguments of the forward call, and the gradients. `out` is not used.
template <class T = void>
struct GatedActivationBackwardArgs : GatedActivationArgs<T> {
  GatedActivationBackwardArgs() = default;
  explicit GatedActivationBackwardArgs(const GatedActivationArgs<T>& forward)
      : GatedActivationArgs<T>(forward) {}

  View<const T> grad_out;
  View<T> grad_gate, grad_up;
};

namespace detail::activation {

struct Function {
  const char* name;
};

inline constexpr Function kGatedActivation{"gated_activation"};
inline constexpr Function kGatedActivationBackward{"gated_activation_backward"};

template <class T, class Visit>
void for_each_field(const GatedActivationArgs<T>& args, Function, Visit visit) {
  visit(input("gate"), args.gate);
  visit(input("up"), args.up);
  visit(input("activation"), args.activation);
  visit(input("out_scale").or_none().saved(false), args.out_scale);
  visit(output("out").may_be(args.gate), args.out);
}

template <class T, class Visit>
void for_each_field(const GatedActivationBackwardArgs<T>& args, Function function, Visit visit) {
  visit(input("grad_out"), args.grad_out);
  for_each_saved_field<GatedActivationArgs<T>>(args, function, visit);
  visit(output("grad_gate"), args.grad_gate);
  visit(output("grad_up"), args.grad_up);
}

inline Status check_halves(const Array& gate, const Array& up) {
  SUREKERN_TRY(check_given("gate", gate));
  SUREKERN_TRY(check_float("gate", gate));
  SUREKERN_TRY(check_axes("gate", gate, gate.rank() >= 1, "(..., width)"));
  SUREKERN_TRY(check_given("up", up));
  SUREKERN_TRY(check_same_type("up", up, "gate", gate));
  return check_shape("up", up, gate.shape, "gate's shape");
}

template <class T>
Status check_shapes(const GatedActivationArgs<T>& args, Function) {
  SUREKERN_TRY(check_halves(args.gate, args.up));
  return check_scaled_result(args.out, args.out_scale, "gate", args.gate);
}

template <class T>
Status check_shapes(const GatedActivationBackwardArgs<T>& args, Function) {
  if (args.out_scale.given) return wrong_value("out_scale is given, but a float8 result has no gradient");
  SUREKERN_TRY(check_halves(args.gate, args.up));
  SUREKERN_TRY(check_like("grad_out", args.grad_out, "gate", args.gate));
  SUREKERN_TRY(check_like("grad_gate", args.grad_gate, "gate", args.gate));
  return check_like("grad_up", args.grad_up, "up", args.up);
}

template <class T, class OnHost>
Status check_values(const GatedActivationArgs<T>& args, Function, OnHost on_host) {
  return check_scale("out_scale", args.out_scale, on_host(args.out_scale.array));
}

/// Rows are as long as all the arrays' strides allow.
struct GatedProblem {
  /// The backward pass has the gate's gradient in the place of the output.
  enum { kGate, kUp, kOut, kGradOut, kGradUp, kArrays };
  using Offsets = Rows<kArrays>::Offsets;

  Strided<1> arrays[kArrays];
  Rows<kArrays> rows;
  int64_t width;
  GateActivation activation;
  Scale out_scale;

  template <class T>
  GatedProblem(const GatedActivationArgs<T>& args, const Array& out, const Array& grad_out = {},
               const Array& grad_up = {})
      : activation(args.activation), out_scale(args.out_scale) {
    Array all[] = {args.gate, args.up, out, grad_out, grad_up};
    while (joins_last_axes(all)) {
    }
    for (int array = 0; array < kArrays; ++array) arrays[array] = Strided<1>(all[array]);
    width = all[kGate].shape.back();
    rows = {without_last(all[kGate].shape),
            {&all[0].strides, &all[1].strides, &all[2].strides, &all[3].strides, &all[4].strides}};
  }

  SUREKERN_HOST_DEVICE bool quantises() const { return arrays[kOut].dtype == DType::float8_e4m3fn; }
  SUREKERN_HOST_DEVICE int64_t stride(int array) const { return arrays[array].strides[0]; }

  template <class T>
  SUREKERN_HOST_DEVICE T* row(int array, const Offsets& offsets) const {
    return static_cast<T*>(arrays[array].data) + offsets.of[array];
  }

 private:
  /// Makes one axis of the last two, if every array allows it.
  static bool joins_last_axes(Array (&all)[kArrays]) {
    const int last = all[kGate].rank() - 1;
    if (last == 0) return false;
    const int64_t outer = all[kGate].shape[last - 1], inner = all[kGate].shape[last];
    for (const Array& array : all) {
      if (outer > 1 && inner > 1 && array.strides[last - 1] != array.strides[last] * inner) return false;
    }
    for (Array& array : all) {
      if (!array) continue;
      array.shape[last - 1] *= inner;
      if (inner > 1) array.strides[last - 1] = array.strides[last];
      array.shape = without_last(array.shape);
      array.strides = without_last(array.strides);
    }
    return true;
  }
};

template <class T>
GatedProblem describe_problem(const GatedActivationArgs<T>& args) {
  return {args, args.out};
}

template <class T>
GatedProblem describe_problem(const GatedActivationBackwardArgs<T>& args) {
  return {args, args.grad_gate, args.grad_out, args.grad_up};
}

/// Checks the arguments and, unless they are empty, calls `run(problem, Type<Element>{})`.
template <bool kBackward, template <class> class Args, class T, class Device, class Run>
Status run_checked(const Args<T>& args, Device device, Run run) {
  return if_accepted(args, kBackward ? kGatedActivationBackward : kGatedActivation, device, [&]() -> Status {
    if (args.gate.empty()) return {};
    const GatedProblem problem = describe_problem(args);
    return dispatch_float<T>(args.gate.dtype, [&](auto type) { return run(problem, type); });
  });
}

}  // namespace detail::activation
}  // namespace surekern
