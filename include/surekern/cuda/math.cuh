// Single instructions that the standard functions would wrap in range checks.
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

/// x * sigmoid(x). 0 below -87. `fast_tanh` would be too coarse for float16.
SUREKERN_DEVICE float silu(float x) { return __fmul_rn(x, fast_reciprocal(1.0f + fast_exp2(x * -kLog2E))); }

/// Within 2^-11 (relative).
SUREKERN_DEVICE float fast_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// NaN if either operand is.
SUREKERN_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

}  // namespace surekern::detail
