// The arguments of attention's backward pass, and their checks.
#pragma once

#include "surekern/fmha/args.h"
#include "surekern/fmha/backward/workspace.h"

namespace surekern {

/// The arguments of the forward call, whose `out` and `lse` are now read, and the gradients. Each has the
/// shape and type of what it is the gradient of. The workspace is another size than the forward call's.
template <class T = void>
struct AttentionBackwardArgs : AttentionArgs<T> {
  AttentionBackwardArgs() = default;
  explicit AttentionBackwardArgs(const AttentionArgs<T>& forward) : AttentionArgs<T>(forward) {}

  View<const T> grad_out;
  AnyInput grad_lse;  ///< Optional.
  View<T> grad_q, grad_k, grad_v;
  AnyOutput grad_sinks;  ///< Optional.
  AnyOutput
      grad_mask;  ///< Optional, of an additive mask. It is summed over the axes that the mask broadcasts.
  /// `out` and `lse` are merged results over more keys than `k` has. `grad_q` is then these keys' part of it.
  bool has_other_keys = false;
};

namespace detail::fmha {

inline constexpr Function kAttentionBackward{"attention_backward", false, false};
inline constexpr Function kVarlenAttentionBackward{"varlen_attention_backward", true, false};

template <class T, class Visit>
void for_each_field(const AttentionBackwardArgs<T>& args, Function function, Visit visit) {
  for_each_saved_field<AttentionArgs<T>>(args, function, visit);
  visit(input("grad_out"), args.grad_out);
  visit(input("grad_lse"), args.grad_lse);
  visit(input("has_other_keys"), args.has_other_keys);
  visit(output("grad_q"), args.grad_q);
  visit(output("grad_k"), args.grad_k);
  visit(output("grad_v"), args.grad_v);
  visit(output("grad_sinks"), args.grad_sinks);
  visit(output("grad_mask").only_if(!function.packed), args.grad_mask);
}

template <class T>
Status check_shapes(const AttentionBackwardArgs<T>& args, Function function) {
  SUREKERN_TRY(check_shapes(static_cast<const AttentionArgs<T>&>(args), function));
  SUREKERN_TRY(check_given("lse", args.lse));
  SUREKERN_TRY(check_like("grad_out", args.grad_out, "out", args.out));
  SUREKERN_TRY(check_like_if_given("grad_lse", args.grad_lse, "lse", args.lse));
  SUREKERN_TRY(check_like("grad_q", args.grad_q, "q", args.q));
  SUREKERN_TRY(check_like("grad_k", args.grad_k, "k", args.k));
  SUREKERN_TRY(check_like("grad_v", args.grad_v, "v", args.v));
  if (args.grad_mask && args.mask.dtype == DType::boolean)
    return wrong_type("grad_mask is given, but a boolean mask has no gradient");
  SUREKERN_TRY(check_like_if_given("grad_mask", args.grad_mask, "mask", args.mask));
  return check_like_if_given("grad_sinks", args.grad_sinks, "sinks", args.sinks);
}

/// See shared_mask.h. No pass then finds the mask's gradient.
template <class T>
bool finds_shared_mask_gradient(const AttentionBackwardArgs<T>& args) {
  const Dims& shape = args.grad_mask.shape;
  return args.grad_mask && !args.has_other_keys && (shape.rank() == 0 || shape[shape.rank() - 1] == 1);
}

template <class T>
GradientProblem describe_gradients(const AttentionBackwardArgs<T>& args) {
  const AttentionProblem forward = describe_problem(args);
  return {forward,
          Strided<4>(args.grad_out),
          Strided<4>(args.grad_q),
          Strided<4>(args.grad_k),
          Strided<4>(args.grad_v),
          finds_shared_mask_gradient(args) ? Strided<4>() : Strided<4>(args.grad_mask),
          Strided<3>(args.grad_lse),
          Strided<1>(args.grad_sinks),
          Packing(args.cu_seqlens_k ? args.cu_seqlens_k : args.cu_seqlens_q, forward.k_length),
          nullptr,
          args.has_other_keys};
}

template <class T>
GradientWorkspace workspace_of(const AttentionBackwardArgs<T>& args, const GradientProblem& problem) {
  return {problem, args.mask ? &args.mask.shape : nullptr,
          args.grad_mask && !finds_shared_mask_gradient(args), args.workspace.data};
}

}  // namespace detail::fmha

template <class T>
size_t workspace_bytes(const AttentionBackwardArgs<T>& args, Cuda) {
  if (!detail::fmha::can_be_sized(args)) return 0;
  return detail::fmha::workspace_of(args, detail::fmha::describe_gradients(args)).bytes;
}

namespace detail::fmha {

/// Checks the arguments and, unless there is nothing to write, calls `run(problem, Type<Element>{})`.
template <class T, class Device, class Run>
Status run_checked(const AttentionBackwardArgs<T>& args, Function function, Device device, Run run) {
  return if_accepted(args, function, device, [&]() -> Status {
    SUREKERN_TRY(check_workspace(args.workspace, workspace_bytes(args, device)));
    const GradientProblem problem = describe_gradients(args);
    if (problem.kv_heads == 0 && !args.grad_mask) return {};
    return dispatch_float<T>(args.q.dtype, [&](auto type) { return run(problem, type); });
  });
}

}  // namespace detail::fmha
}  // namespace surekern
