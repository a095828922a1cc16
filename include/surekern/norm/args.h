// The arguments of the norms, their checks, and the form in which kernels get them.
#pragma once

#include <optional>

#include "surekern/core/checks.h"
#include "surekern/core/strided.h"

namespace surekern {

/// `T` is the type of x: float, __half, __nv_bfloat16, Float16 or BFloat16. With void, it is chosen at run
/// time, and kernels for all three types are compiled.
template <class T = void>
struct NormArgs {
  View<const T> x;           ///< (..., width)
  AnyInput residual;         ///< The add_ forms only: x's shape, and x's type or float32.
  AnyInput weight;           ///< Optional: (width), any float type.
  AnyInput bias;             ///< Optional: (width), any float type.
  std::optional<float> eps;  ///< By default 1e-6 for RMSNorm and 1e-5 for LayerNorm.
  float weight_offset = 0;   ///< Added to the weight, if there is one.
  AnyOutput out;             ///< x's shape and type. May be x.
  AnyOutput residual_out;    ///< The add_ forms only: residual's shape and type. May be residual.
};

namespace detail {

struct NormKind {
  const char* name;
  bool centres;
  bool adds;
};

inline constexpr NormKind kRmsNorm{"rms_norm", false, false};
inline constexpr NormKind kLayerNorm{"layer_norm", true, false};
inline constexpr NormKind kAddRmsNorm{"add_rms_norm", false, true};
inline constexpr NormKind kAddLayerNorm{"add_layer_norm", true, true};

inline Status check_columns(const char* name, const Array& array, int64_t width) {
  SUREKERN_TRY(check_float(name, array));
  if (!array || array.shape == Dims{width}) return {};
  return wrong_value(name, " has shape ", array.shape, ", but x's last axis is ", width);
}

template <class T>
Status check_shapes(const NormArgs<T>& args, NormKind kind) {
  SUREKERN_TRY(check_given("x", args.x));
  SUREKERN_TRY(check_float("x", args.x));
  SUREKERN_TRY(check_axes("x", args.x, args.x.rank() >= 1, "(..., width)"));
  if (kind.adds) {
    SUREKERN_TRY(check_given("residual", args.residual));
    SUREKERN_TRY(check_float("residual", args.residual));
    if (args.residual.dtype != args.x.dtype && args.residual.dtype != DType::float32) {
      return wrong_type("residual is ", args.residual.dtype, ", but must be float32 or x's type, ",
                        args.x.dtype);
    }
    SUREKERN_TRY(check_shape("residual", args.residual, args.x.shape, "x's shape"));
    SUREKERN_TRY(check_given("residual_out", args.residual_out));
    SUREKERN_TRY(check_same_type("residual_out", args.residual_out, "residual", args.residual));
    SUREKERN_TRY(check_shape("residual_out", args.residual_out, args.x.shape, "x's shape"));
  } else if (args.residual || args.residual_out) {
    return wrong_value("residual and residual_out belong to add_", kind.name);
  }
  SUREKERN_TRY(check_columns("weight", args.weight, args.x.shape.back()));
  SUREKERN_TRY(check_columns("bias", args.bias, args.x.shape.back()));
  if (args.eps && !(*args.eps >= 0 && *args.eps < kInfinity)) {
    return wrong_value("eps is ", *args.eps, ", but must be finite and at least 0");
  }
  SUREKERN_TRY(check_finite("weight_offset", args.weight_offset));
  SUREKERN_TRY(check_given("out", args.out));
  SUREKERN_TRY(check_same_type("out", args.out, "x", args.x));
  return check_shape("out", args.out, args.x.shape, "x's shape");
}

struct NormProblem {
  enum { kX, kResidual, kOut, kResidualOut, kArrays };

  Rows<kArrays> rows;
  Strided<1> arrays[kArrays];
  Strided<1> weight, bias;
  int64_t width;
  float eps, weight_offset;
  bool centres;

  SUREKERN_HOST_DEVICE bool adds() const { return bool(arrays[kResidual]); }
  /// The type of what is normalised: the residual's if there is one.
  DType total_type() const { return arrays[adds() ? kResidual : kX].dtype; }

  template <class T>
  SUREKERN_HOST_DEVICE T* row(int array, const Rows<kArrays>::Offsets& offsets) const {
    return static_cast<T*>(arrays[array].data) + offsets.of[array];
  }
};

/// Checks the arguments and, unless they are empty, calls `run(problem, Type<Element>{})`.
template <class T, class Run>
Status run_checked(const NormArgs<T>& args, NormKind kind, Run run) {
  const auto check_and_run = [&]() -> Status {
    SUREKERN_TRY(check_shapes(args, kind));
    SUREKERN_TRY(check_memory(
        {{"x", args.x}, {"residual", args.residual}, {"weight", args.weight}, {"bias", args.bias}},
        {{"out", args.out, &args.x}, {"residual_out", args.residual_out, &args.residual}}));
    if (args.x.empty()) return {};
    const NormProblem problem{
        {without_last(args.x.shape),
         {&args.x.strides, &args.residual.strides, &args.out.strides, &args.residual_out.strides}},
        {Strided<1>(args.x), Strided<1>(args.residual), Strided<1>(args.out), Strided<1>(args.residual_out)},
        Strided<1>(args.weight),
        Strided<1>(args.bias),
        args.x.shape.back(),
        args.eps.value_or(kind.centres ? 1e-5f : 1e-6f),
        args.weight ? args.weight_offset : 0.0f,
        kind.centres};
    return dispatch_float<T>(args.x.dtype, [&](auto type) { return run(problem, type); });
  };
  return named(kind.name, check_and_run());
}

}  // namespace detail
}  // namespace surekern
