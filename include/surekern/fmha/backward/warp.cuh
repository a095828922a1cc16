// A warp's 16 rows of a band: everything but the loads and the products, which differ between the kernels.
#pragma once

#include "surekern/cuda/accumulator_rows.cuh"
#include "surekern/cuda/tile.cuh"
#include "surekern/fmha/backward/band.cuh"
#include "surekern/fmha/scores.cuh"

namespace surekern::detail::fmha {

/// To one of the thread's two rows: loading both at once would need too many registers.
template <class Entry, class Scores>
SUREKERN_DEVICE void add_mask(Scores& scores, int half, const Entry* entries, int64_t stride, int keys) {
#pragma unroll
  for (int i = 0; i < Scores::kCount; ++i) {
    const int column = Scores::column_of(i);
    if (Scores::half_of(i) == half) {
      const Entry entry = column < keys ? entries[column * stride] : Entry{};
      scores.values[i] = ScoreRule::with_mask(scores.values[i], ScoreRule::mask_term(entry));
    }
  }
}

/// In each step, `scores` come as Q K^T and `dp` as dO V^T, or as their transposes: see problem.h.
template <class T, class Tiles>
class GradientWarp {
 public:
  using Scores = Accumulator<Tiles::kOthers>;
  using Operand = Operand16<T, Tiles::kOthers>;
  using Terms = StepTerms<Tiles::kOthers>;
  using Runs = EarlierRuns<Accumulator<Tiles::kSize>>;
  using RunsMemory = typename Runs::Memory[Tiles::kFindsDqOrDk + Tiles::kFindsDv];

  /// `row` is the warp's first in the band.
  SUREKERN_DEVICE GradientWarp(const PassParams& params, const Band<int>& band, int row, RunsMemory& runs)
      : params_(params),
        problem_(params.problem),
        band_(band),
        row_(row),
        open_(uniform(band.visible_to_all(row, 16))),
        dq_or_dk_runs_(runs[0]),
        dv_runs_(runs[Tiles::kFindsDqOrDk && Tiles::kFindsDv]) {
    if constexpr (Tiles::kFindsDqOrDk) dq_or_dk.clear();
    if constexpr (Tiles::kFindsDv) dv.clear();
#pragma unroll
    for (int half = 0; !Tiles::kOwnsKeys && half < 2; ++half) {
      if (is_live(half)) own_terms_[half] = stored_terms(half);
    }
  }

  /// `scores` become P = exp(S - lse). With options, `dp` becomes (dP - delta) * (1 - c^2).
  SUREKERN_DEVICE void weigh(Scores& scores, Scores& dp, const Steps<Tiles>& step, const Terms& terms) {
    if constexpr (Tiles::kOptions && Tiles::kFindsDqOrDk)
      for_each_value([&](int i) { dp.values[i] -= delta(terms, i); });
    if constexpr (Tiles::kOptions)
      problem_.score.cap<TensorCoreMath<T>, Scores::kCount>(scores.values,
                                                            Tiles::kFindsDqOrDk ? dp.values : nullptr);
    // Rounded as the forward pass rounded the highest score, so that even a huge one cancels against the lse.
    problem_.score.scale<Scores::kCount>(scores.values);
    if constexpr (Tiles::kOptions) add_biases(scores, step);
    if (!open_.covers({step.first_other, step.first_other + Tiles::kOthers}))
      hide_scores(scores, band_, row_, step.first_other);
    for_each_value([&](int i) {
      const float lse = Tiles::kOwnsKeys ? of_column(terms.lse, i) : own_terms_[Scores::half_of(i)].lse;
      scores.values[i] = fast_exp2((scores.values[i] - lse) * kLog2E);
      if constexpr (Tiles::kOptions && Tiles::kOwnsKeys) scores.values[i] *= of_column(terms.share, i);
      if constexpr (kFindsShares) weight_sums_[Scores::half_of(i)] += scores.values[i];
    });
  }

  static SUREKERN_DEVICE Operand rounded(const Scores& weights) {
    return Operand::of([&](int i) { return weights.values[i]; });
  }

  /// dS = P * (dP - delta). Beside dV there are no registers to keep P as floats, so it is taken `rounded`.
  SUREKERN_DEVICE Operand score_gradients(const Scores& weights, const Operand& rounded, const Scores& dp,
                                          const Terms& terms) const {
    return Operand::of([&](int i) {
      return (Tiles::kFindsDv ? rounded[i] : weights.values[i]) *
             (Tiles::kOptions ? dp.values[i] : dp.values[i] - delta(terms, i));
    });
  }

  /// Once its products are in the sums.
  SUREKERN_DEVICE void end_step() {
    if (++steps_ % kRunSteps != 0) return;
    if constexpr (Tiles::kFindsDqOrDk) dq_or_dk_runs_.take(dq_or_dk, steps_ == kRunSteps);
    if constexpr (Tiles::kFindsDv) dv_runs_.take(dv, steps_ == kRunSteps);
  }

  template <bool kAnyLayout>
  SUREKERN_DEVICE void store() {
    if (steps_ >= kRunSteps) {
      if constexpr (Tiles::kFindsDqOrDk) dq_or_dk_runs_.give_back(dq_or_dk);
      if constexpr (Tiles::kFindsDv) dv_runs_.give_back(dv);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float share = 1;
      if (kFindsShares && !problem_.has_other_keys) {
        own_terms_[half].take_sum(warp_sum(weight_sums_[half], 4), problem_.sink(band_.head));
        share = own_terms_[half].share;
        if (is_live(half) && threadIdx.x % 4 == 0) stored_terms(half).share = share;
      }
      if constexpr (Tiles::kFindsDqOrDk)
        store_row<kAnyLayout>(dq_or_dk, 0, half, problem_.score.gradient_factor() * share);
      if constexpr (Tiles::kFindsDv) store_row<kAnyLayout>(dv, 1, half, 1.0f);
    }
  }

  Accumulator<Tiles::kSize> dq_or_dk, dv;

 private:
  /// Without a mask, the lse has lost no more to rounding than the scores have.
  static constexpr bool kFindsShares = Tiles::kOptions && !Tiles::kOwnsKeys;
  static constexpr unsigned kRunSteps = kTermsInARun<T> / Tiles::kOthers;

  template <class Visit>
  static SUREKERN_DEVICE void for_each_value(Visit visit) {
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) visit(i);
  }

  static SUREKERN_DEVICE float of_column(const float* terms, int i) {
    // As one word, or the compiler would load each of the two by itself.
    uint64_t pair =
        *reinterpret_cast<const uint64_t*>(terms + Scores::first_column() + Scores::column_of(i & ~1));
    return __uint_as_float(uint32_t(pair >> i % 2 * 32));
  }

  SUREKERN_DEVICE float delta(const Terms& terms, int i) const {
    return Tiles::kOwnsKeys ? of_column(terms.delta, i) : own_terms_[Scores::half_of(i)].delta;
  }

  SUREKERN_DEVICE int row(int half) const { return row_ + Scores::row(half); }
  SUREKERN_DEVICE bool is_live(int half) const { return band_.live.holds(row(half)); }
  SUREKERN_DEVICE RowTerms& stored_terms(int half) const {
    return problem_.terms_of(band_.index, band_.head, band_.first_row + row(half));
  }

  /// ALiBi and the mask.
  SUREKERN_DEVICE void add_biases(Scores& scores, const Steps<Tiles>& step) const {
    const int head = band_.head + step.head;
    if (problem_.slopes) {
      const float slope = problem_.slope(band_.number, head);
      const int64_t distance = band_.position + (row(0) - step.first_other);
      add_alibi(scores, {slope, slope}, {distance, distance + 8});
    }
    if (!problem_.mask ||
        band_.clear.covers(band_.met.within({step.first_other, step.first_other + Tiles::kOthers})))
      return;
    const Strided<4>& mask = problem_.mask;
    const int other = step.first_other + Scores::first_column();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = band_.first_row + lesser(row(half), band_.rows - 1);
      const int64_t offset = Tiles::kOwnsKeys ? mask.offset(band_.index, head, other, own)
                                              : mask.offset(band_.index, head, own, other);
      dispatch_mask(mask.dtype, [&](auto type) {
        add_mask(scores, half, mask.at<const typename decltype(type)::type>() + offset,
                 mask.strides[Tiles::kOwnsKeys ? 2 : 3], band_.met.end - other);
      });
    }
  }

  template <bool kAnyLayout>
  SUREKERN_DEVICE void store_row(const Accumulator<Tiles::kSize>& sums, int member, int half,
                                 float factor) const {
    const Strided<4>& array = problem_.gradient(Tiles::kOwnsKeys, member);
    T* const to =
        array.at<T>(band_.index, band_.first_row + row(half), Tiles::kOwnsKeys ? band_.kv_head : band_.head);
    const int columns = row(half) < band_.rows ? problem_.size(member) : 0;
    const auto word = [&, has_sums = is_live(half),
                       blank = pack_pair<T>(band_.blank(), band_.blank())](int eight) {
      const int i = 4 * eight + 2 * half;
      const uint32_t pair = pack_pair<T>(sums.values[i] * factor, sums.values[i + 1] * factor);
      return has_sums ? pair : blank;
    };
    if (!kAnyLayout || params_.access.writes[Tiles::kOwnsKeys][member]) {
      store_row_wide<Tiles::kSize>(to, columns, word);
    } else {
      store_row_narrow<Tiles::kSize>(to, array.strides[3], columns, word);
    }
  }

  const PassParams& params_;
  const GradientProblem& problem_;
  const Band<int>& band_;
  int row_;
  Interval<int> open_;  // all of the warp's rows meet these
  Runs dq_or_dk_runs_, dv_runs_;
  unsigned steps_ = 0;
  RowTerms own_terms_[2];
  float weight_sums_[2] = {0, 0};
};

}  // namespace surekern::detail::fmha
