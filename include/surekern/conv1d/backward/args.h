// The arguments of the convolution's backward pass, and their checks.
#pragma once

#include "surekern/conv1d/backward/tuning.h"

namespace surekern {

/// The arguments of the forward call, and the gradients. Each has the shape and type of what it is the
/// gradient of. `out` is not used, nor are the contents of `state_out`. `state` must still be the old one.
template <class T = void>
struct Conv1dBackwardArgs : Conv1dArgs<T> {
  Conv1dBackwardArgs() = default;
  explicit Conv1dBackwardArgs(const Conv1dArgs<T>& forward) : Conv1dArgs<T>(forward) {}

  View<const T> grad_out;
  View<const T> grad_state_out;  ///< Optional.
  View<T> grad_x;
  AnyOutput grad_weight, grad_bias;  ///< Optional.
  View<T> grad_state;                ///< Optional.
  Workspace workspace;               ///< At least `workspace_bytes(args, device)`.
};

namespace detail::conv1d {

inline constexpr Function kCausalConv1dBackward{"causal_conv1d_backward"};

template <class T, class Visit>
void for_each_field(const Conv1dBackwardArgs<T>& args, Function function, Visit visit) {
  visit(input("grad_out"), args.grad_out);
  visit(input("grad_state_out"), args.grad_state_out);
  for_each_saved_field<Conv1dArgs<T>>(args, function, visit);
  visit(output("grad_x"), args.grad_x);
  visit(output("grad_weight"), args.grad_weight);
  visit(output("grad_bias"), args.grad_bias);
  visit(output("grad_state"), args.grad_state);
  visit(updated("workspace"), args.workspace);
}

/// The forward call, with gradients in the place of its results.
template <class T>
Conv1dArgs<T> forward_of(const Conv1dBackwardArgs<T>& args) {
  Conv1dArgs<T> forward = args;
  forward.out = args.grad_x;
  if (args.grad_state_out) static_cast<Array&>(forward.state_out) = args.grad_state_out;
  return forward;
}

template <class T>
Status check_shapes(const Conv1dBackwardArgs<T>& args, Function) {
  if (args.state_out)
    SUREKERN_TRY(check_like_if_given("grad_state_out", args.grad_state_out, "state_out", args.state_out));
  SUREKERN_TRY(check_inputs(Convolution(forward_of(args))));
  SUREKERN_TRY(check_like("grad_out", args.grad_out, "x", args.x));
  SUREKERN_TRY(check_like("grad_x", args.grad_x, "x", args.x));
  SUREKERN_TRY(check_like_if_given("grad_weight", args.grad_weight, "weight", args.weight));
  SUREKERN_TRY(check_like_if_given("grad_bias", args.grad_bias, "bias", args.bias));
  return check_like_if_given("grad_state", args.grad_state, "state", args.state);
}

template <class T, class OnHost>
Status check_values(const Conv1dBackwardArgs<T>& args, Function function, OnHost on_host) {
  return check_values(Convolution(forward_of(args)), function, on_host);
}

template <class T>
ConvGradientProblem describe_gradients(const Conv1dBackwardArgs<T>& args) {
  const Convolution call(args);
  const bool links_readers = args.grad_state && call.slot_args().written_slots();
  ConvGradientProblem problem{describe_problem(Convolution(forward_of(args))),
                              sequences_of(args.grad_out, bool(args.cu_seqlens)),
                              Strided<3>(args.grad_state),
                              filters_of(args.grad_weight),
                              Strided<1>(args.grad_bias),
                              Extent(args.grad_out),
                              args.copies_other_rows,
                              links_readers ? StateReaders::bytes(args.state.shape[0], call.sequences()) : 0,
                              {}};
  if (!args.grad_state_out) problem.state_out = {};
  return problem;
}

}  // namespace detail::conv1d

template <class T>
size_t workspace_bytes(const Conv1dBackwardArgs<T>&, Cpu) {
  return 0;
}

/// Depends on shapes and options, never on addresses, strides or contents.
template <class T>
size_t workspace_bytes(const Conv1dBackwardArgs<T>& args, Cuda) {
  if (!detail::conv1d::check_shapes(args, detail::conv1d::kCausalConv1dBackward))
    return 0;  // the call will say what is wrong
  return detail::conv1d::scratch_bytes(detail::conv1d::describe_gradients(args));
}

namespace detail::conv1d {

/// Checks the arguments, and dispatches to `run`.
template <class T, class Device, class Run>
Status run_checked(const Conv1dBackwardArgs<T>& args, Device device, Run run) {
  return if_accepted(args, kCausalConv1dBackward, device, [&]() -> Status {
    const ConvGradientProblem problem = describe_gradients(args);
    if (std::is_same_v<Device, Cuda>) SUREKERN_TRY(check_workspace(args.workspace, scratch_bytes(problem)));
    return dispatch_convolution<T>(args.x.dtype, problem, run);
  });
}

}  // namespace detail::conv1d
}  // namespace surekern
