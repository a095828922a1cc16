// Rounding attention's outputs, which are weighted means of values.
#pragma once

#include "surekern/cuda/pack.cuh"

namespace surekern::detail::fmha {

/// As `pack_pair`. The weights were rounded to T, which can lift a mean of float16's largest values past
/// them, by up to 2^-11. That much saturates, and anything larger is infinite.
template <class T>
SUREKERN_DEVICE uint32_t pack_means(float low, float high) {
  if constexpr (!std::is_same_v<T, Float16>) return pack_pair<T>(low, high);
  constexpr float kLowering = 1 - 0x1p-10f;
  const uint32_t lowered = pack_pair<T>(low * kLowering, high * kLowering);
  uint32_t word;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  // Adding 2^-24 of `lowered` changes nothing unless that is infinite.
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(word) : "r"(lowered), "r"(0x00010001));
  return word;
}

/// `mean(0)` to `mean(3)`, as any type.
template <class T, class Mean>
SUREKERN_DEVICE Pack<T, 4> pack_four_means(Mean mean) {
  if constexpr (std::is_same_v<T, float>) {
    return Pack<T, 4>::of(mean);
  } else {
    return {{pack_means<T>(mean(0), mean(1)), pack_means<T>(mean(2), mean(3))}};
  }
}

}  // namespace surekern::detail::fmha
