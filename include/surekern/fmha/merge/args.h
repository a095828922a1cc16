// The arguments of merge_attention, their checks, and the arithmetic that both devices share.
#pragma once

#include "surekern/core/checks.h"
#include "surekern/core/strided.h"

namespace surekern {

/// `T` is the type of the outputs, as for NormArgs.
template <class T = void>
struct MergeAttentionArgs {
  View<const T> out_a, out_b;  ///< (..., Dv)
  AnyInput lse_a, lse_b;       ///< (...), float32
  View<T> out;                 ///< May be out_a.
  AnyOutput lse;               ///< May be lse_a.
};

namespace detail {

inline constexpr const char* kMergeName = "merge_attention";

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

/// Each part's share of a row. A part without keys has share 0, and its values must not be read as numbers.
struct MergeShares {
  float a, b, lse;

  static SUREKERN_HOST_DEVICE MergeShares of(float lse_a, float lse_b) {
    if (lse_a == -kInfinity && lse_b == -kInfinity) return {0, 0, -kInfinity};
    const float ratio = lse_a == lse_b ? 1 : expf(-fabsf(lse_a - lse_b));
    const float larger = 1 / (1 + ratio), smaller = ratio * larger;
    return lse_a < lse_b ? MergeShares{smaller, larger, lse_b + log1pf(ratio)}
                         : MergeShares{larger, smaller, lse_a + log1pf(ratio)};
  }
};

struct MergeProblem {
  enum { kOutA, kOutB, kOut, kLseA, kLseB, kLse, kArrays };

  Rows<kArrays> rows;
  Strided<1> arrays[kArrays];
  int64_t width;

  template <class T>
  SUREKERN_HOST_DEVICE T* row(int array, const Rows<kArrays>::Offsets& offsets) const {
    return static_cast<T*>(arrays[array].data) + offsets.of[array];
  }
};

/// Checks the arguments and, unless there are no rows, calls `run(problem, Type<Element>{})`.
template <class T, class Run>
Status run_checked(const MergeAttentionArgs<T>& args, Run run) {
  const auto check_and_run = [&]() -> Status {
    SUREKERN_TRY(check_shapes(args));
    SUREKERN_TRY(check_memory(
        {{"out_a", args.out_a}, {"lse_a", args.lse_a}, {"out_b", args.out_b}, {"lse_b", args.lse_b}},
        {{"out", args.out, &args.out_a}, {"lse", args.lse, &args.lse_a}}));
    if (args.lse.empty()) return {};
    const MergeProblem problem{{args.lse.shape,
                                {&args.out_a.strides, &args.out_b.strides, &args.out.strides,
                                 &args.lse_a.strides, &args.lse_b.strides, &args.lse.strides}},
                               {Strided<1>(args.out_a), Strided<1>(args.out_b), Strided<1>(args.out),
                                Strided<1>(args.lse_a), Strided<1>(args.lse_b), Strided<1>(args.lse)},
                               args.out.shape.back()};
    return dispatch_float<T>(args.out.dtype, [&](auto type) { return run(problem, type); });
  };
  return named(kMergeName, check_and_run());
}

}  // namespace detail
}  // namespace surekern
