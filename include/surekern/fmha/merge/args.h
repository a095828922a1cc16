// The arguments of merge_attention, and their checks.
#pragma once

#include "surekern/fmha/checks.h"
#include "surekern/fmha/merge/problem.h"

namespace surekern {

/// `T` is the type of the outputs, as for NormArgs.
template <class T = void>
struct MergeAttentionArgs {
  View<const T> out_a, out_b;  ///< (..., Dv)
  AnyInput lse_a, lse_b;       ///< (...), float32
  View<T> out;                 ///< May be out_a.
  AnyOutput lse;               ///< May be lse_a.
};

/// The arguments of the forward call, of which `out` and `lse` are not used, and the gradients. Each has the
/// shape and type of what it is the gradient of.
template <class T = void>
struct MergeAttentionBackwardArgs : MergeAttentionArgs<T> {
  MergeAttentionBackwardArgs() = default;
  explicit MergeAttentionBackwardArgs(const MergeAttentionArgs<T>& forward)
      : MergeAttentionArgs<T>(forward) {}

  View<const T> grad_out;
  AnyInput grad_lse;  ///< Optional.
  View<T> grad_out_a, grad_out_b;
  AnyOutput grad_lse_a, grad_lse_b;
};

namespace detail::fmha {

inline constexpr Function kMergeAttention{"merge_attention"};
inline constexpr Function kMergeAttentionBackward{"merge_attention_backward"};

template <class T, class Visit>
void for_each_field(const MergeAttentionArgs<T>& args, Function, Visit visit) {
  visit(input("out_a"), args.out_a);
  visit(input("lse_a"), args.lse_a);
  visit(input("out_b"), args.out_b);
  visit(input("lse_b"), args.lse_b);
  visit(output("out").may_be(args.out_a), args.out);
  visit(output("lse").may_be(args.lse_a), args.lse);
}

template <class T, class Visit>
void for_each_field(const MergeAttentionBackwardArgs<T>& args, Function function, Visit visit) {
  visit(input("grad_out"), args.grad_out);
  visit(input("grad_lse"), args.grad_lse);
  for_each_saved_field<MergeAttentionArgs<T>>(args, function, visit);
  visit(output("grad_out_a"), args.grad_out_a);
  visit(output("grad_lse_a"), args.grad_lse_a);
  visit(output("grad_out_b"), args.grad_out_b);
  visit(output("grad_lse_b"), args.grad_lse_b);
}

template <class T>
Status check_shapes(const MergeAttentionArgs<T>& args, Function) {
  SUREKERN_TRY(check_given("out_a", args.out_a));
  SUREKERN_TRY(check_float("out_a", args.out_a));
  SUREKERN_TRY(check_axes("out_a", args.out_a, args.out_a.rank() >= 1, "(..., head size)"));
  const auto check_output = [&](const char* name, const Array& array) -> Status {
    SUREKERN_TRY(check_given(name, array));
    SUREKERN_TRY(check_same_type(name, array, "out_a", args.out_a));
    return check_shape(name, array, args.out_a.shape, "out_a's shape");
  };
  const auto check_lse = [&](const char* name, const Array& array) -> Status {
    SUREKERN_TRY(check_given(name, array));
    SUREKERN_TRY(check_type(name, array, array.dtype == DType::float32, "float32"));
    return check_shape(name, array, without_last(args.out_a.shape), "out_a's shape without its last axis");
  };
  SUREKERN_TRY(check_lse("lse_a", args.lse_a));
  SUREKERN_TRY(check_output("out_b", args.out_b));
  SUREKERN_TRY(check_lse("lse_b", args.lse_b));
  SUREKERN_TRY(check_output("out", args.out));
  return check_lse("lse", args.lse);
}

template <class T>
Status check_shapes(const MergeAttentionBackwardArgs<T>& args, Function function) {
  MergeAttentionArgs<T> forward = args;
  static_cast<Array&>(forward.out) = args.out_a;
  static_cast<Array&>(forward.lse) = args.lse_a;
  SUREKERN_TRY(check_shapes(forward, function));
  SUREKERN_TRY(check_like("grad_out", args.grad_out, "out_a", args.out_a));
  SUREKERN_TRY(check_like_if_given("grad_lse", args.grad_lse, "lse_a", args.lse_a));
  SUREKERN_TRY(check_like("grad_out_a", args.grad_out_a, "out_a", args.out_a));
  SUREKERN_TRY(check_like("grad_lse_a", args.grad_lse_a, "lse_a", args.lse_a));
  SUREKERN_TRY(check_like("grad_out_b", args.grad_out_b, "out_b", args.out_b));
  return check_like("grad_lse_b", args.grad_lse_b, "lse_b", args.lse_b);
}

template <class T, class OnHost>
Status check_values(const MergeAttentionArgs<T>&, Function, OnHost) {
  return {};  // it has no lengths or settings
}

/// Checks the arguments and, unless there are no rows, calls `run(problem, Type<Element>{})`.
template <class T, class Device, class Run>
Status run_checked(const MergeAttentionArgs<T>& args, Device device, Run run) {
  return if_accepted(args, kMergeAttention, device, [&]() -> Status {
    if (args.lse.empty()) return {};
    const MergeProblem problem(args.out_a, args.out_b, args.out, args.lse_a, args.lse_b, args.lse);
    return dispatch_float<T>(args.out.dtype, [&](auto type) { return run(problem, type); });
  });
}

template <class T, class Device, class Run>
Status run_checked(const MergeAttentionBackwardArgs<T>& args, Device device, Run run) {
  return if_accepted(args, kMergeAttentionBackward, device, [&]() -> Status {
    if (args.lse_a.empty()) return {};
    const MergeGradientProblem problem(args.out_a, args.out_b, args.grad_out, args.grad_out_a,
                                       args.grad_out_b, args.lse_a, args.lse_b, args.grad_lse,
                                       args.grad_lse_a, args.grad_lse_b);
    return dispatch_float<T>(args.out_a.dtype, [&](auto type) { return run(problem, type); });
  });
}

}  // namespace detail::fmha
}  // namespace surekern
