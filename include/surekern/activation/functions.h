// The activations and their derivatives, for both devices. Each is x * s(x), where s rises from 0 to 1:
//
//   silu       s = sigmoid(x)
//   gelu       s = the normal distribution function
//   gelu_tanh  s = (1 + tanh(u)) / 2 = sigmoid(2 u), with u = sqrt(2 / pi) * (x + 0.044715 x^3)
//
// `Number` is a float or a vector of floats. `Math` has its `exp2`, `reciprocal` and `multiply_add`.
#pragma once

#include <type_traits>

#include "surekern/core/config.h"

namespace surekern {

enum class GateActivation { silu, gelu, gelu_tanh };

namespace detail::activation {

template <class Number>
struct Activated {
  Number value, slope;
};

template <class Math, class Number>
class Functions {
 public:
  SUREKERN_EITHER_SIDE
  template <GateActivation kActivation>
  static SUREKERN_HOST_DEVICE Activated<Number> at(Number x) {
    // Beyond 100 every s is constant, and the cube could overflow.
    const Number magnitude = x < 0 ? -x : x, near = magnitude > 100 ? all(100) : magnitude,
                 square = near * near;
    Number share, density;  // s and its derivative
    if constexpr (kActivation == GateActivation::gelu) {
      const Number bell = Math::exp2(square * (-0.5f * kLog2E)), tail = normal_tail(near, bell);
      share = x < 0 ? tail : Math::multiply_add(tail, all(-1), all(1));
      density = bell * 0.39894228f;
    } else {
      constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
      constexpr bool kIsSilu = kActivation == GateActivation::silu;
      const Number rate =
          kIsSilu ? all(-kLog2E) : Math::multiply_add(square, all(-kCubic * kLog2E), all(-kLinear * kLog2E));
      // The smaller of s and 1 - s, from the larger, so that nothing cancels.
      const Number odds = Math::exp2(near * rate), larger = Math::reciprocal(1.0f + odds),
                   smaller = odds * larger;
      share = x < 0 ? smaller : larger;
      density = smaller * larger;
      if (!kIsSilu) density *= Math::multiply_add(square, all(3 * kCubic), all(kLinear));
    }
    return {x * share, Math::multiply_add(x, density, share)};
  }

 private:
  static SUREKERN_HOST_DEVICE Number all(float value) { return value - Number{}; }

  /// P(X > x) for x >= 0, within 3e-7 (relative), where `bell` is exp(-x^2 / 2). 1 + erf would cancel.
  SUREKERN_EITHER_SIDE
  static SUREKERN_HOST_DEVICE Number normal_tail(Number x, Number bell) {
    const Number t = Math::reciprocal(Math::multiply_add(x, all(0.3f), all(1)));
    // The minimax polynomial in t for tail / (t * bell), from the highest power down.
    constexpr float kTerms[] = {0.0356762446f, -0.157209367f, 0.206364587f, -0.0536940508f,
                                0.128567234f,  0.0999117643f, 0.120754234f, 0.119629279f};
    Number series = all(kTerms[0]);
    SUREKERN_UNROLLED
    for (int term = 1; term < 8; ++term) series = Math::multiply_add(series, t, all(kTerms[term]));
    return series * t * bell;
  }
};

/// Calls `body` with the activation as a constant.
SUREKERN_EITHER_SIDE
template <class Body>
SUREKERN_HOST_DEVICE void dispatch_activation(GateActivation activation, Body body) {
  using Kind = GateActivation;
  if (activation == Kind::silu) return body(std::integral_constant<Kind, Kind::silu>{});
  if (activation == Kind::gelu) return body(std::integral_constant<Kind, Kind::gelu>{});
  body(std::integral_constant<Kind, Kind::gelu_tanh>{});
}

}  // namespace detail::activation
}  // namespace surekern
