// The arguments of the norms, their checks, and the form in which kernels get them.
#pragma once

#include <optional>

#include "surekern/core/call.h"
#include "surekern/core/statistics.h"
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
  AnyOutput out;             ///< x's shape, and x's type unless there is an out_scale. May be x.
  AnyOutput residual_out;    ///< The add_ forms only: residual's shape and type. May be residual.

  /// Optional: a number, or a float32 array of one element. `out` is then float8 e4m3, and gets the result
  /// divided by this, saturating.
  PerRow<float> out_scale;
  View<const T> gate;       ///< gated_rms_norm only: x's shape.
  bool norm_first = false;  ///< gated_rms_norm only.
  /// gated_rms_norm only: each run of this many columns is normalised by itself. By default the whole row.
  std::optional<int64_t> group_size;
};

namespace detail::norm {

struct Function {
  const char* name;
  bool centres, adds, gates;
};

inline constexpr Function kRmsNorm{"rms_norm", false, false, false};
inline constexpr Function kLayerNorm{"layer_norm", true, false, false};
inline constexpr Function kAddRmsNorm{"add_rms_norm", false, true, false};
inline constexpr Function kAddLayerNorm{"add_layer_norm", true, true, false};
inline constexpr Function kGatedRmsNorm{"gated_rms_norm", false, false, true};

template <class T, class Visit>
void for_each_field(const NormArgs<T>& args, Function function, Visit visit) {
  // The backward pass of an add_ form needs only the total.
  visit(input("x").saved(!function.adds), args.x);
  visit(input("residual").only_if(function.adds).saved(false), args.residual);
  visit(input("gate").only_if(function.gates), args.gate);
  visit(input("weight"), args.weight);
  visit(input("bias").only_if(!function.gates), args.bias);
  visit(input("eps"), args.eps);
  visit(input("weight_offset"), args.weight_offset);
  visit(input("out_scale").or_none().only_if(!function.gates).saved(false), args.out_scale);
  visit(input("norm_first").only_if(function.gates), args.norm_first);
  visit(input("group_size").or_none().only_if(function.gates), args.group_size);
  visit(output("out").may_be(args.x), args.out);
  visit(output("residual_out").may_be(args.residual).only_if(function.adds).saved(true), args.residual_out);
}

inline Status check_columns(const char* name, const Array& array, int64_t width) {
  SUREKERN_TRY(check_float(name, array));
  if (!array || array.shape == Dims{width}) return {};
  return wrong_value(name, " has shape ", array.shape, ", but x's last axis is ", width);
}

template <class T>
Status check_residual(const NormArgs<T>& args) {
  SUREKERN_TRY(check_given("residual", args.residual));
  SUREKERN_TRY(check_float("residual", args.residual));
  if (args.residual.dtype != args.x.dtype && args.residual.dtype != DType::float32) {
    return wrong_type("residual is ", args.residual.dtype, ", but must be float32 or x's type, ",
                      args.x.dtype);
  }
  SUREKERN_TRY(check_shape("residual", args.residual, args.x.shape, "x's shape"));
  SUREKERN_TRY(check_given("residual_out", args.residual_out));
  SUREKERN_TRY(check_same_type("residual_out", args.residual_out, "residual", args.residual));
  return check_shape("residual_out", args.residual_out, args.x.shape, "x's shape");
}

template <class T>
Status check_gate(const NormArgs<T>& args) {
  SUREKERN_TRY(check_given("gate", args.gate));
  SUREKERN_TRY(check_same_type("gate", args.gate, "x", args.x));
  SUREKERN_TRY(check_shape("gate", args.gate, args.x.shape, "x's shape"));
  const int64_t width = args.x.shape.back();
  if (!args.group_size || (*args.group_size > 0 && width % *args.group_size == 0)) return {};
  return wrong_value("group_size is ", *args.group_size, ", but must be positive and divide x's last axis, ",
                     width);
}

template <class T>
Status check_shapes(const NormArgs<T>& args, Function function) {
  SUREKERN_TRY(check_given("x", args.x));
  SUREKERN_TRY(check_float("x", args.x));
  SUREKERN_TRY(check_axes("x", args.x, args.x.rank() >= 1, "(..., width)"));
  if (function.adds) SUREKERN_TRY(check_residual(args));
  if (function.gates) SUREKERN_TRY(check_gate(args));
  SUREKERN_TRY(check_columns("weight", args.weight, args.x.shape.back()));
  SUREKERN_TRY(check_columns("bias", args.bias, args.x.shape.back()));
  if (args.eps) SUREKERN_TRY(check_not_negative("eps", *args.eps));
  SUREKERN_TRY(check_finite("weight_offset", args.weight_offset));
  return check_scaled_result(args.out, args.out_scale, "x", args.x);
}

template <class T, class OnHost>
Status check_values(const NormArgs<T>& args, Function, OnHost on_host) {
  return check_scale("out_scale", args.out_scale, on_host(args.out_scale.array));
}

/// With groups, a row is one group of a row of x.
struct NormForm : RowForm {
  int64_t groups;
  float weight_offset;
  bool adds, gates, norm_first;
  Strided<1> weight, bias;

  template <class T>
  NormForm(const NormArgs<T>& args, Function function)
      : RowForm{args.group_size.value_or(args.x.shape.back()),
                args.eps.value_or(function.centres ? 1e-5f : 1e-6f), function.centres, !args.norm_first},
        groups(args.group_size ? args.x.shape.back() / width : 1),
        weight_offset(args.weight && args.weight_offset != 0 ? args.weight_offset
                                                             : -0.0f),  // -0 changes no bit
        adds(function.adds),
        gates(function.gates),
        norm_first(args.norm_first),
        weight(args.weight),
        bias(args.bias) {}
};

/// With `kCount` arrays of x's shape.
template <int kCount>
struct NormRows : NormForm {
  static constexpr int kArrays = kCount;
  Strided<1> arrays[kArrays];
  Rows<kArrays> rows;

  template <class T, class... Arrays>
  NormRows(const NormArgs<T>& args, Function function, const Arrays&... all)
      : NormForm(args, function),
        arrays{Strided<1>(all)...},
        rows(without_last(args.x.shape), {&all.strides...}) {}

  SUREKERN_HOST_DEVICE int64_t row_count() const { return rows.count * groups; }

  struct Place {
    typename Rows<kArrays>::Offsets offsets;
    int64_t first_column;
  };

  template <class Types>
  SUREKERN_HOST_DEVICE Place locate(int64_t row) const {
    if (!Types::kGates || groups == 1) return {rows.locate(row), 0};
    const Division split = divide(row, groups);
    return {rows.locate(split.quotient), split.remainder * width};
  }

  template <class T>
  SUREKERN_HOST_DEVICE T* at(int array, const Place& place, int64_t column) const {
    return arrays[array].template at<T>(place.first_column + column) + place.offsets.of[array];
  }
};

struct NormProblem : NormRows<4> {
  /// The second input is the residual or the gate.
  enum { kX, kSecond, kOut, kResidualOut };

  Scale out_scale;
  Extent extents[2];  ///< Of the two inputs.

  SUREKERN_HOST_DEVICE bool quantises() const { return arrays[kOut].dtype == DType::float8_e4m3fn; }
  /// The type of what is normalised.
  DType total_type() const { return gates ? DType::float32 : arrays[adds ? kSecond : kX].dtype; }

  /// In which a kernel holds the weight and the bias.
  DType column_type() const {
    const DType x = arrays[kX].dtype;
    return (!weight || weight.dtype == x) && (!bias || bias.dtype == x) ? x : DType::float32;
  }
};

/// What a kernel is compiled for. `Total` is the type in which it holds what it normalises.
template <class Input, class Held, bool kWithGate>
struct NormTypes {
  using T = Input;
  using Total = Held;
  using Second = std::conditional_t<kWithGate, T, Total>;
  static constexpr bool kGates = kWithGate;
  static constexpr int kWidening = sizeof(Total) / sizeof(T);
};

/// Calls `body(NormTypes<T, ...>{})`.
template <class T, class Problem, class Body>
Status dispatch_norm_types(const Problem& problem, Body body) {
  if (problem.gates) return body(NormTypes<T, float, true>{});
  return dispatch_same_or_float32<T>(problem.total_type(), [&](auto total) {
    return body(NormTypes<T, typename decltype(total)::type, false>{});
  });
}

template <class T>
NormProblem describe_problem(const NormArgs<T>& args, Function function) {
  const Array& second = function.gates ? static_cast<const Array&>(args.gate) : args.residual;
  return {{args, function, args.x, second, args.out, args.residual_out},
          Scale(args.out_scale),
          {Extent(args.x), Extent(second)}};
}

/// Checks the arguments and, unless they are empty, calls `run(problem, Type<Element>{})`.
template <class T, class Device, class Run>
Status run_checked(const NormArgs<T>& args, Function function, Device device, Run run) {
  return if_accepted(args, function, device, [&]() -> Status {
    if (args.x.empty()) return {};
    const NormProblem problem = describe_problem(args, function);
    return dispatch_float<T>(args.x.dtype, [&](auto type) { return run(problem, type); });
  });
}

}  // namespace detail::norm
}  // namespace surekern
