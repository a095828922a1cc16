// The online softmax of the two rows that a thread holds of a tensor core accumulator.
//
// Weights are relative to a reference score that need not be the highest. A tile is weighed without looking
// for its highest score, and only if a weight then proves too large is the reference raised and the tile
// weighed again. Most tiles thus skip the maximum and the rescaling, a third of the usual instructions.
// Whether a row's reference is raised depends on that row alone, so its bits do not depend on its neighbours.
#pragma once

#include "surekern/cuda/long_sum.cuh"
#include "surekern/cuda/math.cuh"
#include "surekern/cuda/mma.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/problem.h"

namespace surekern::detail::fmha {

/// For score.h.
struct TensorCoreMath : ExactMath {
  static SUREKERN_DEVICE float tanh(float x) { return fast_tanh(x); }
};

/// Brings the outputs that were summed before a tile to that tile's references.
struct Rescale {
  bool is_needed = false;
  float factors[2] = {1, 1};

  template <class Outputs>
  SUREKERN_DEVICE void apply(Outputs& outputs) const {
    if (!is_needed) return;
#pragma unroll
    for (int i = 0; i < Outputs::kCount; ++i) outputs.values[i] *= factors[Outputs::half_of(i)];
  }
};

/// The whole warp calls each function. `unit` is what the scores still lack, and is positive.
class OnlineSoftmax {
 public:
  /// May change the scores.
  template <class Scores, class Weights>
  SUREKERN_DEVICE Rescale weigh(Scores& scores, float unit, Weights& weights) {
    const float log2_unit = unit * kLog2E;
    Rescale rescale;
    rescale.is_needed = !is_settled_;
    bool raises[2] = {is_unsettled(0, log2_unit), is_unsettled(1, log2_unit)};
    float sums[2];
    while (true) {
      if (rescale.is_needed) raise(scores, log2_unit, raises, rescale);
      exponentiate(weights, sums,
                   [&](int i, float offset) { return fmaf(scores.values[i], log2_unit, offset); });
      if (!__any_sync(kWholeWarp, fmaxf(sums[0], sums[1]) > kLargestSum)) break;
      rescale.is_needed = true;
#pragma unroll
      for (int half = 0; half < 2; ++half) raises[half] = warp_max(sums[half], 4) > kLargestSum;
    }
    add(sums);
    return rescale;
  }

  /// Whether every row has a reference that `try_weighing` can use.
  SUREKERN_DEVICE bool is_settled() const { return is_settled_; }

  /// One attempt, with weights of 2^exponent(i, offset), after which `holds()` is asked. False, with nothing
  /// changed, if the tile must go to `weigh` after all.
  template <class Weights, class Exponent, class Holds>
  SUREKERN_DEVICE bool try_weighing(Weights& weights, Exponent exponent, Holds holds) {
    float sums[2];
    exponentiate(weights, sums, exponent);
    if (!__all_sync(kWholeWarp, holds() && fmaxf(sums[0], sums[1]) <= kLargestSum)) return false;
    add(sums);
    return true;
  }

  /// Brings the `earlier` runs of the outputs' sum to the present references.
  template <class Outputs>
  SUREKERN_DEVICE void lead(const EarlierRuns<Outputs>& earlier, float unit) const {
    earlier.follow(references_,
                   [unit](float old, float present) { return factor_between(old, present, unit * kLog2E); });
  }

  SUREKERN_DEVICE RowTotal total(int half, float unit) const {
    return {__fmul_rn(references_[half], unit), warp_sum(sums_[half], 4)};
  }

 private:
  /// Of a thread's weights in one row of a tile. float16 holds each of them with room to spare.
  static constexpr float kLargestSum = 1024;
  /// One fused instruction scales a score and subtracts the reference, but leaves the rounding error of the
  /// offset in the exponent. Past this size the error would show, so the reference is subtracted first.
  static constexpr float kLargestOffset = 512;

  static SUREKERN_DEVICE float factor_between(float old, float reference, float log2_unit) {
    return reference == old ? 1.0f : fast_exp2((old - reference) * log2_unit);
  }

  /// Such a row has no reference yet, or one too large for an offset, and `raise` must see each of its tiles.
  SUREKERN_DEVICE bool is_unsettled(int half, float log2_unit) const {
    return fabsf(references_[half] * log2_unit) > kLargestOffset;
  }

  template <class Weights, class Exponent>
  SUREKERN_DEVICE void exponentiate(Weights& weights, float (&sums)[2], Exponent exponent) const {
    using Layout = Accumulator<4 * Weights::kWords>;
    weights = Weights::of([&](int i) {
      const int half = Layout::half_of(i);
      const float weight = fast_exp2(exponent(i, offsets_[half]));
      sums[half] = Layout::column_of(i) == 0 ? weight : sums[half] + weight;
      return weight;
    });
  }

  SUREKERN_DEVICE void add(const float (&sums)[2]) {
    sums_[0] += sums[0];
    sums_[1] += sums[1];
  }

  /// Lifts the chosen rows' references to their highest scores.
  template <class Scores>
  SUREKERN_DEVICE void raise(Scores& scores, float log2_unit, const bool (&raises)[2], Rescale& rescale) {
    float tops[4] = {scores.values[0], scores.values[1], scores.values[2], scores.values[3]};
#pragma unroll
    for (int i = 4; i < Scores::kCount; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores.values[i]);

    float subtracted[2] = {0, 0};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = warp_max(fmaxf(tops[2 * half], tops[2 * half + 1]), 4), old = references_[half];
      const float reference = references_[half] = raises[half] ? fmaxf(old, top) : old;
      const float factor = factor_between(old, reference, log2_unit);
      const bool has_offset = !is_unsettled(half, log2_unit);
      offsets_[half] = has_offset ? -reference * log2_unit : 0;
      if (raises[half] && !has_offset && reference != -kInfinity) subtracted[half] = reference;
      sums_[half] = __fmul_rn(sums_[half], factor);
      rescale.factors[half] *= factor;
    }
    is_settled_ = !__any_sync(kWholeWarp, is_unsettled(0, log2_unit) || is_unsettled(1, log2_unit));
    if (is_settled_) return;
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) scores.values[i] -= subtracted[Scores::half_of(i)];
  }

  float references_[2] = {-kInfinity, -kInfinity};
  float offsets_[2] = {0, 0};
  float sums_[2] = {0, 0};  // over this thread's columns
  bool is_settled_ = false;
};

}  // namespace surekern::detail::fmha
