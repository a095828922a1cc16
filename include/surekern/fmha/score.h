// The score transform and its derivative, for every kernel. From a product x = q . k, in this order:
//
//   c = tanh(cap_factor * x) with a soft cap, or else x
//   s = unit * c - slope * |distance| + mask
//   ds/dx = unit * cap_factor * (1 - c^2) with a soft cap, or else unit
//
// `Number` is a float, a double or a vector of floats. `Math` has its `tanh` and `multiply_add`.
#pragma once

#include <cfloat>
#include <cmath>

#include "surekern/core/convert.h"

namespace surekern::detail::fmha {

struct ExactMath {
  static SUREKERN_HOST_DEVICE float tanh(float x) { return ::tanhf(x); }
  static SUREKERN_HOST_DEVICE double tanh(double x) { return ::tanh(x); }
  static SUREKERN_HOST_DEVICE float multiply_add(float a, float b, float c) { return ::fmaf(a, b, c); }
  static SUREKERN_HOST_DEVICE double multiply_add(double a, double b, double c) { return ::fma(a, b, c); }
};

struct ScoreRule {
  bool caps;
  float cap_factor;
  float unit;  ///< The soft cap, or without one the scale.

  /// A `softcap` of 0 is none.
  static ScoreRule of(float scale, float softcap) {
    if (softcap == 0) return {false, 0, scale};
    return {true, greater(lesser(scale / softcap, FLT_MAX), -FLT_MAX), softcap};
  }

  /// For products that still lack a `factor`, such as the scale of float8 keys.
  SUREKERN_HOST_DEVICE ScoreRule with_factor(float factor) const {
    return {caps, cap_factor * factor, unit * (caps ? 1.0f : factor)};
  }

  /// From x to c. Also multiplies `gradients` by 1 - c^2, if they are given.
  SUREKERN_EITHER_SIDE
  template <class Math, int kCount, class Number>
  SUREKERN_HOST_DEVICE void cap(Number* values, Number* gradients = nullptr) const {
    if (!caps) return;
    SUREKERN_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      const Number capped = values[i] = Math::tanh(values[i] * cap_factor);
      if (gradients) gradients[i] *= Math::multiply_add(-capped, capped, Number{} + 1);
    }
  }

  /// From c to unit * c, rounded alike in every kernel.
  SUREKERN_EITHER_SIDE
  template <int kCount, class Number>
  SUREKERN_HOST_DEVICE void scale(Number* values) const {
    SUREKERN_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<Number, float>) {
        values[i] = rounded_product(values[i], unit);
      } else {
        values[i] *= unit;
      }
    }
  }

  /// Both, for one number.
  SUREKERN_EITHER_SIDE
  template <class Math, class Number>
  SUREKERN_HOST_DEVICE Number transformed(Number product, Number* gradient = nullptr) const {
    cap<Math, 1>(&product, gradient);
    scale<1>(&product);
    return product;
  }

  /// The rest of ds/dx, beside what `cap` applies.
  SUREKERN_HOST_DEVICE float gradient_factor() const { return caps ? unit * cap_factor : unit; }

  /// score - slope * |distance|
  SUREKERN_EITHER_SIDE
  template <class Number>
  static SUREKERN_HOST_DEVICE Number with_alibi(Number score, Number slope, Number distance) {
    if constexpr (std::is_same_v<Number, float>) {
      return fmaf(-slope, fabsf(distance), score);
    } else {
      return score - slope * (distance < 0 ? -distance : distance);
    }
  }

  /// What a mask's entry adds.
  template <class Entry>
  static SUREKERN_HOST_DEVICE float mask_term(Entry entry) {
    if constexpr (std::is_same_v<Entry, uint8_t>) {
      return entry ? 0.0f : -kInfinity;
    } else {
      return to_float(entry);
    }
  }

  /// By selection where it hides, because a hidden key's score may have overflowed.
  template <class Number>
  static SUREKERN_HOST_DEVICE Number with_mask(Number score, float term) {
    return term == -kInfinity ? term : score + term;
  }
};

/// Calls `body(Type<Entry>{})` with the type of a mask's entries.
SUREKERN_EITHER_SIDE
template <class Body>
SUREKERN_HOST_DEVICE auto dispatch_mask(DType dtype, Body body) {
  if (dtype == DType::boolean) return body(Type<uint8_t>{});
  if (dtype == DType::bfloat16) return body(Type<BFloat16>{});
  if (dtype == DType::float16) return body(Type<Float16>{});
  return body(Type<float>{});
}

}  // namespace surekern::detail::fmha
