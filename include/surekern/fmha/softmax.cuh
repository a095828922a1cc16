// The running softmax of the two rows that a thread holds of a tensor core accumulator.
#pragma once

#include "surekern/cuda/math.cuh"
#include "surekern/cuda/warp.cuh"

namespace surekern::detail {

/// Sets the scores from column `visible[half]` on to -inf. By selection, because they may be NaN.
template <class Scores>
SUREKERN_DEVICE void hide_scores(Scores& scores, const int (&visible)[2]) {
  const int own[2] = {visible[0] - Scores::first_column(), visible[1] - Scores::first_column()};
#pragma unroll
  for (int i = 0; i < Scores::kCount; ++i) {
    if (Scores::column_of(i) >= own[Scores::half_of(i)]) scores.values[i] = -kInfinity;
  }
}

class RunningSoftmax {
 public:
  /// `log2_scale` is the scores' scale times log2(e). It is positive.
  SUREKERN_DEVICE explicit RunningSoftmax(float log2_scale) : log2_scale_(log2_scale) {}

  /// Turns a tile of unscaled scores into weights.
  template <class Scores>
  SUREKERN_DEVICE void advance(Scores& scores) {
    float references[2], offsets[2];
    float tops[2][2] = {{highest_[0], -kInfinity}, {highest_[1], -kInfinity}};
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      float& top = tops[Scores::half_of(i)][i % 2];
      top = fmaxf(top, scores.values[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float highest = warp_max(fmaxf(tops[half][0], tops[half][1]), 4);
      references[half] = highest == -kInfinity ? 0.0f : highest;
      offsets[half] = -references[half] * log2_scale_;
      rescale_[half] = fast_exp2((highest_[half] - references[half]) * log2_scale_);
      highest_[half] = highest;
      sums_[half] *= rescale_[half];
    }

    // One fused instruction scales a score and subtracts the highest, but leaves the rounding error of the
    // offset in the exponent. Past this size the error would show, so the highest is subtracted first.
    constexpr float kLargestOffset = 512;
    if (__any_sync(kWholeWarp, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > kLargestOffset)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        (fabsf(offsets[half]) > kLargestOffset ? offsets[half] : references[half]) = 0;
      }
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) scores.values[i] -= references[Scores::half_of(i)];
    }
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      scores.values[i] = fast_exp2(fmaf(scores.values[i], log2_scale_, offsets[Scores::half_of(i)]));
      sums_[Scores::half_of(i)] += scores.values[i];
    }
  }

  /// Brings what was summed before the last `advance` to the new highest score.
  template <class Outputs>
  SUREKERN_DEVICE void rescale(Outputs& outputs) const {
#pragma unroll
    for (int i = 0; i < Outputs::kCount; ++i) outputs.values[i] *= rescale_[Outputs::half_of(i)];
  }

  /// The row's denominator, relative to its highest score. The whole warp calls it.
  SUREKERN_DEVICE float sum(int half) const { return warp_sum(sums_[half], 4); }
  SUREKERN_DEVICE float highest(int half) const { return highest_[half]; }

 private:
  float log2_scale_;
  float highest_[2] = {-kInfinity, -kInfinity};
  float sums_[2] = {0, 0};  // over this thread's columns
  float rescale_[2];
};

}  // namespace surekern::detail
