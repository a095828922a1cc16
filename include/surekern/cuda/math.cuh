// Arithmetic of a single thread: mostly instructions that the standard functions would wrap in range checks.
#pragma once

#include "surekern/core/config.h"

namespace surekern::detail {

/// Within 2 units in the last place; subnormal results become 0.
SUREKERN_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Within 1 unit in the last place; subnormal results become 0.
SUREKERN_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Within 1 unit in the last place, by a Newton step.
SUREKERN_DEVICE float inverse_root(float x) {
  const float rough = rsqrtf(x);
  return rough == 0 ? 0 : fmaf(0.5f * rough, fmaf(-x * rough, rough, 1.0f), rough);
}

/// 0 below -87. `fast_tanh` would be too coarse for float16.
SUREKERN_DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(x * -kLog2E)); }

SUREKERN_DEVICE float silu(float x) { return __fmul_rn(x, sigmoid(x)); }

SUREKERN_DEVICE float silu_slope(float x) { return fmaf(silu(x), 1.0f - sigmoid(x), sigmoid(x)); }

/// Within 2^-11 (relative).
SUREKERN_DEVICE float fast_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Of `term(0)`, `term(1)`, ..., a power of two of them, as a tree.
template <int kCount, int kFirst = 0, class Term>
SUREKERN_DEVICE auto sum_in_pairs(Term term) {
  if constexpr (kCount == 1) {
    return term(kFirst);
  } else {
    return sum_in_pairs<kCount / 2, kFirst>(term) + sum_in_pairs<kCount / 2, kFirst + kCount / 2>(term);
  }
}

/// NaN if either operand is.
SUREKERN_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

}  // namespace surekern::detail
