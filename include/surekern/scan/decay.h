// Steps and decays, for every kernel. `Number` is a float or a vector of floats, and `Math` has its `exp2`,
// `sigmoid` and `multiply_add`.
#pragma once

#include "surekern/scan/problem.h"

namespace surekern::detail::scan {

/// log(1 + exp(x)), within 5e-7 (relative) plus the rounding of x * log2(e).
SUREKERN_EITHER_SIDE
template <class Math, class Number>
SUREKERN_HOST_DEVICE Number softplus(Number x) {
  const Number zero{}, small = Math::exp2((x > 0 ? -x : x) * kLog2E);
  // Chebyshev's interpolant of log(1 + e) / e on [0, 1], from degree 8 down.
  constexpr float kTerms[] = {0.0051261019f, -0.0290740654f, 0.0775160864f, -0.136022478f, 0.190768808f,
                              -0.248353988f, 0.333181202f,   -0.499994457f, 0.99999994f};
  Number series = zero + kTerms[0];
  SUREKERN_UNROLLED
  for (int degree = 1; degree < 9; ++degree)
    series = Math::multiply_add(series, small, zero + kTerms[degree]);
  return Math::multiply_add(series, small, x > 0 ? x : zero);
}

/// From dt + dt_bias to the selective scan's d, and optionally its derivative. NaN stays NaN.
SUREKERN_EITHER_SIDE
template <class Math, class Number, int kCount, class Slopes = std::nullptr_t>
SUREKERN_HOST_DEVICE void step_sizes(const ScanProblem& problem, Number (&steps)[kCount],
                                     [[maybe_unused]] Slopes slopes = nullptr) {
  constexpr bool kFindsSlopes = std::is_pointer_v<Slopes>;
  if constexpr (kFindsSlopes) {
    SUREKERN_UNROLLED
    for (int i = 0; i < kCount; ++i) slopes[i] = Number{} + 1;
  }
  if (problem.softplus) {
    SUREKERN_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kFindsSlopes) slopes[i] = Math::sigmoid(steps[i]);
      steps[i] = softplus<Math>(steps[i]);
    }
  }
  if (problem.dt_min == -kInfinity && problem.dt_max == kInfinity) return;
  SUREKERN_UNROLLED
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kFindsSlopes)
      slopes[i] = ((steps[i] < problem.dt_min) | (steps[i] > problem.dt_max)) ? Number{} : slopes[i];
    steps[i] = steps[i] < problem.dt_min ? Number{} + problem.dt_min : steps[i];
    steps[i] = steps[i] > problem.dt_max ? Number{} + problem.dt_max : steps[i];
  }
}

SUREKERN_EITHER_SIDE
template <class Math, class Number>
SUREKERN_HOST_DEVICE Number step_size(const ScanProblem& problem, Number biased) {
  Number steps[] = {biased};
  step_sizes<Math>(problem, steps);
  return steps[0];
}

template <class Number>
struct SlopedStep {
  Number size, slope;

  SUREKERN_EITHER_SIDE
  template <class Math>
  static SUREKERN_HOST_DEVICE SlopedStep of(const ScanProblem& problem, Number biased) {
    Number steps[] = {biased}, slope;
    step_sizes<Math>(problem, steps, &slope);
    return {steps[0], slope};
  }
};

/// exp(x) as a sum. In one float, a decay near 1 would be off by up to 3e-8, and a state that lasts for n
/// tokens by n times that.
template <class Number>
struct Decay {
  Number whole, rest;

  SUREKERN_EITHER_SIDE
  template <class Math>
  static SUREKERN_HOST_DEVICE Decay of(Number x) {
    const Number zero{};
    // Taylor's series of (exp(x) - 1) / x.
    Number series = Math::multiply_add(x, zero + 1.0f / 24, zero + 1.0f / 6);
    series = Math::multiply_add(Math::multiply_add(series, x, zero + 0.5f), x, zero + 1);
    const auto is_weak = x * x < 0x1p-8f;
    return {is_weak ? zero + 1 : Math::exp2(x * kLog2E), is_weak ? series * x : zero};
  }

  /// decay * state + added
  SUREKERN_EITHER_SIDE
  template <class Math>
  SUREKERN_HOST_DEVICE Number apply(Number state, Number added) const {
    return Math::multiply_add(whole, state, Math::multiply_add(rest, state, added));
  }

  SUREKERN_EITHER_SIDE
  template <class Math>
  SUREKERN_HOST_DEVICE Number times(Number state) const {
    return Math::multiply_add(whole, state, rest * state);
  }
};

}  // namespace surekern::detail::scan
