// The arguments of merge_attention, and their checks.
#pragma once

#include "surekern/core/checks.h"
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

namespace detail {

inline constexpr const char* kMergeName = "merge_attention";
inline constexpr const char* kMergeBackwardName = "merge_attention_backward";

template <class T>
Status check_shapes(const MergeAttentionArgs<T>& args) {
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
Status check_shapes(const MergeAttentionBackwardArgs<T>& args) {
  MergeAttentionArgs<T> forward = args;
  static_cast<Array&>(forward.out) = args.out_a;
  static_cast<Array&>(forward.lse) = args.lse_a;
  SUREKERN_TRY(check_shapes(forward));
  SUREKERN_TRY(check_gradient("grad_out", args.grad_out, "out_a", args.out_a));
  SUREKERN_TRY(check_optional_gradient("grad_lse", args.grad_lse, "lse_a", args.lse_a));
  SUREKERN_TRY(check_gradient("grad_out_a", args.grad_out_a, "out_a", args.out_a));
  SUREKERN_TRY(check_gradient("grad_lse_a", args.grad_lse_a, "lse_a", args.lse_a));
  SUREKERN_TRY(check_gradient("grad_out_b", args.grad_out_b, "out_b", args.out_b));
  return check_gradient("grad_lse_b", args.grad_lse_b, "lse_b", args.lse_b);
}

/// Checks the arguments and, unless there are no rows, calls `run(problem, Type<Element>{})`.
template <class T, class Run>
Status run_checked(const MergeAttentionArgs<T>& args, Run run) {
  const auto check_and_run = [&]() -> Status {
    SUREKERN_TRY(check_shapes(args));
    SUREKERN_TRY(check_memory(
        {{"out_a", args.out_a}, {"lse_a", args.lse_a}, {"out_b", args.out_b}, {"lse_b", args.lse_b}},
        {{"out", args.out, &args.out_a}, {"lse", args.lse, &args.lse_a}}));
    if (args.lse.empty()) return {};
    const MergeProblem problem(args.out_a, args.out_b, args.out, args.lse_a, args.lse_b, args.lse);
    return dispatch_float<T>(args.out.dtype, [&](auto type) { return run(problem, type); });
  };
  return named(kMergeName, check_and_run());
}

template <class T, class Run>
Status run_checked(const MergeAttentionBackwardArgs<T>& args, Run run) {
  const auto check_and_run = [&]() -> Status {
    SUREKERN_TRY(check_shapes(args));
    SUREKERN_TRY(check_memory({{"out_a", args.out_a},
                               {"lse_a", args.lse_a},
                               {"out_b", args.out_b},
                               {"lse_b", args.lse_b},
                               {"grad_out", args.grad_out},
                               {"grad_lse", args.grad_lse}},
                              {{"grad_out_a", args.grad_out_a},
                               {"grad_lse_a", args.grad_lse_a},
                               {"grad_out_b", args.grad_out_b},
                               {"grad_lse_b", args.grad_lse_b}}));
    if (args.lse_a.empty()) return {};
    const MergeGradientProblem problem(args.out_a, args.out_b, args.grad_out, args.grad_out_a,
                                       args.grad_out_b, args.lse_a, args.lse_b, args.grad_lse,
                                       args.grad_lse_a, args.grad_lse_b);
    return dispatch_float<T>(args.out_a.dtype, [&](auto type) { return run(problem, type); });
  };
  return named(kMergeBackwardName, check_and_run());
}

}  // namespace detail
}  // namespace surekern
