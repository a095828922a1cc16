// The online softmax of the two rows that a thread holds of a tensor core accumulator.
//
// Weights are relative to a reference score that need not be the highest. It is raised only for a score whose
// weight would be too large, so most tiles skip the rescaling. Most also skip looking for such a score: they
// are weighed at once, and again if a weight proves too large. A warp to which that happens looks first for a
// while. Either way a row's reference depends on that row alone, so its bits do not depend on its neighbours.
#pragma once

#include "surekern/cuda/long_sum.cuh"
#include "surekern/cuda/math.cuh"
#include "surekern/cuda/mma.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/problem.h"

namespace surekern::detail::fmha {

/// For score.h, as exact as results of type T need.
template <class T>
struct TensorCoreMath : ExactMath {
  static SUREKERN_DEVICE float tanh(float x) { return std::is_same_v<T, float> ? tanhf(x) : fast_tanh(x); }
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

/// The whole warp calls each function. `unit` is what the scores still lack, and is positive. `T` is the
/// outputs' type.
template <class T>
class OnlineSoftmax {
 public:
  /// May change the scores.
  template <class Scores, class Weights>
  SUREKERN_DEVICE Rescale weigh(Scores& scores, float unit, Weights& weights) {
    const float log2_unit = unit * kLog2E;
    Rescale rescale;
    float sums[2];
    while (true) {
      if (limit_ != kCalm) look(scores, log2_unit, rescale);
      exponentiate(weights, sums,
                   [&](int i, float offset) { return fmaf(scores.values[i], log2_unit, offset); });
      if (kAlwaysRaises || !__any_sync(kWholeWarp, fmaxf(sums[0], sums[1]) > __uint_as_float(limit_))) break;
      limit_ = kWary + kLooksAfterARaise;
    }
    add(sums);
    return rescale;
  }

  /// For other rows, or other keys. It stays as wary as it was.
  SUREKERN_DEVICE void restart() {
    const uint32_t limit = greater(limit_, kWary) | kUnsettled;
    *this = {};
    limit_ = limit;
  }

  /// Whether every row has a reference that `try_weighing` can use.
  SUREKERN_DEVICE bool is_settled() const { return !(limit_ & kUnsettled); }

  /// One attempt, with weights of 2^exponent(i, offset), after which `holds()` is asked. False, with nothing
  /// changed, if the tile must go to `weigh` after all.
  template <class Weights, class Exponent, class Holds>
  SUREKERN_DEVICE bool try_weighing(Weights& weights, Exponent exponent, Holds holds) {
    float sums[2];
    exponentiate(weights, sums, exponent);
    if (!__all_sync(kWholeWarp, holds() && fmaxf(sums[0], sums[1]) <= __uint_as_float(kCalm))) return false;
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
  /// A weight may reach about 2^kHeadroom, which float16 must hold. A tile in which no thread's sum for a row
  /// passes that has no score over `kLargestExponent`.
  static constexpr int kHeadroom = std::is_same_v<T, BFloat16> ? 32 : 15;
  static constexpr float kLargestExponent = kHeadroom + 0.5f;
  /// One fused instruction scales a score and subtracts the reference, but leaves the rounding error of the
  /// offset in the exponent. Past this size the error would show, so the reference is subtracted first. In
  /// float32 it always would.
  static constexpr bool kAlwaysRaises = std::is_same_v<T, float>;
  static constexpr float kLargestOffset = kAlwaysRaises ? -1 : 512;
  /// To spare a register, `limit_` is the bits of the largest sum that passes, and also a count. Past `kWary`
  /// any sum passes, because the warp looks first: the bits above the lowest count for how many more tiles,
  /// and the lowest says that some row is unsettled.
  static constexpr uint32_t kCalm = (127 + kHeadroom) << 23, kWary = 254 << 23;
  static constexpr uint32_t kUnsettled = 1, kOneLook = 2, kLooksAfterARaise = 48 * kOneLook;

  static SUREKERN_DEVICE float factor_between(float old, float reference, float log2_unit) {
    return reference == old ? 1.0f : fast_exp2((old - reference) * log2_unit);
  }

  /// Such a row has no reference yet, or one too large for an offset, and `look` must see each of its tiles.
  SUREKERN_DEVICE bool is_unsettled(int half, float log2_unit) const {
    return fabsf(references_[half] * log2_unit) > kLargestOffset;
  }

  template <class Weights, class Exponent>
  SUREKERN_DEVICE void exponentiate(Weights& weights, float (&sums)[2], Exponent exponent) const {
    using Layout = Accumulator<2 * Weights::kBytes / sizeof(typename Weights::Element)>;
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

  SUREKERN_DEVICE bool is_too_high(float score, int half, float log2_unit) const {
    return fmaf(score, log2_unit, offsets_[half]) > kLargestExponent;
  }

  /// Lifts the references of the rows that need it to their highest scores.
  template <class Scores>
  SUREKERN_DEVICE void look(Scores& scores, float log2_unit, Rescale& rescale) {
    float tops[4] = {scores.values[0], scores.values[1], scores.values[2], scores.values[3]};
#pragma unroll
    for (int i = 4; i < Scores::kCount; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores.values[i]);
    const float own[] = {fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])};
    if (!kAlwaysRaises && is_settled()) {
      limit_ = limit_ == kWary ? kCalm : limit_ - kOneLook;
      if (!__any_sync(kWholeWarp, is_too_high(own[0], 0, log2_unit) | is_too_high(own[1], 1, log2_unit)))
        return;
      limit_ = kWary + kLooksAfterARaise;
    }

    float subtracted[2] = {0, 0};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = warp_max(own[half], 4), old = references_[half];
      const bool raises = is_unsettled(half, log2_unit) | is_too_high(top, half, log2_unit);
      const float reference = references_[half] = raises ? fmaxf(old, top) : old;
      const float factor = rescale.factors[half] = factor_between(old, reference, log2_unit);
      const bool has_offset = !is_unsettled(half, log2_unit);
      offsets_[half] = has_offset ? -reference * log2_unit : 0;
      if (!has_offset && reference != -kInfinity) subtracted[half] = reference;
      sums_[half] = __fmul_rn(sums_[half], factor);
    }
    rescale.is_needed =
        !kAlwaysRaises || __any_sync(kWholeWarp, rescale.factors[0] != 1 || rescale.factors[1] != 1);
    if (!__any_sync(kWholeWarp, is_unsettled(0, log2_unit) || is_unsettled(1, log2_unit))) {
      limit_ = limit_ == (kWary | kUnsettled) ? kCalm : limit_ & ~kUnsettled;
      return;
    }
    limit_ |= kUnsettled;
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) scores.values[i] -= subtracted[Scores::half_of(i)];
  }

  float references_[2] = {-kInfinity, -kInfinity};
  float offsets_[2] = {0, 0};
  float sums_[2] = {0, 0};  // over this thread's columns
  uint32_t limit_ = kWary | kUnsettled;
};

}  // namespace surekern::detail::fmha
