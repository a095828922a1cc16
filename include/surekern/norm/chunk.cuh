// The arithmetic on one chunk of a row, which both norm kernels share so that they give the same bits.
#pragma once

#include "surekern/cuda/math.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/norm/args.h"
#include "surekern/norm/tuning.h"

namespace surekern::detail::norm {

template <Finish kFinish>
using FinishOf = std::integral_constant<Finish, kFinish>;

template <class Types, class Weight>
class NormChunk {
 public:
  using T = typename Types::T;
  static constexpr int kCount = kChunk<T>;
  using Inputs = Pack<T, kCount>;
  using Seconds = Pack<typename Types::Second, kCount>;
  using Totals = Pack<typename Types::Total, kCount>;
  using Weights = Pack<Weight, kCount>;

  static SUREKERN_DEVICE bool has_second(const NormProblem& problem) {
    return !std::is_same_v<Inputs, Totals> || Types::kGates || problem.adds;
  }

  static SUREKERN_DEVICE float reciprocal_scale(const NormProblem& problem) {
    return fast_reciprocal(problem.out_scale.at(0));
  }

  /// Returns the chunk's moments.
  SUREKERN_DEVICE Moments fill(const NormProblem& problem, const Inputs& x, const Seconds& second,
                               bool has_second) {
    if constexpr (Types::kGates) {
      totals_ = Totals::of([&](int i) { return __fmul_rn(x[i], silu(second[i])); });
    } else if (has_second) {
      totals_ = Totals::of([&](int i) { return x[i] + second[i]; });
    } else if constexpr (std::is_same_v<Inputs, Totals>) {
      totals_ = x;
    }
    return moments_of([&](int i) { return Types::kGates && problem.norm_first ? x[i] : totals_[i]; });
  }

  SUREKERN_DEVICE Moments centred_moments(const RowStatistics& row, int columns = kCount) const {
    return moments_of([&](int i) { return i < columns ? __fmul_rn(totals_[i] - row.mean, row.unit) : 0.0f; });
  }

  SUREKERN_DEVICE Totals& totals() { return totals_; }

  /// A pack of T, or of Float8. Each `Finish` leaves out only steps that would change no bit.
  template <Finish kFinish>
  SUREKERN_DEVICE auto results(const NormProblem& problem, const RowStatistics& row, float per_scale,
                               const Weights& weights, const Weights& biases) const {
    const Totals totals = totals_.afresh();
    return Pack<std::conditional_t<kFinish == Finish::to_float8, Float8, T>, kCount>::of([&](int i) {
      if (kFinish == Finish::scales) return __fmul_rn(totals[i], row.inverse_deviation) * weights[i];
      if (kFinish == Finish::shifts)
        return fmaf(fmaf(totals[i], row.inverse_deviation, row.offset), weights[i], biases[i]);
      const float normalised = fmaf(totals[i] - row.mean, row.inverse_deviation, row.offset);
      const float result =
          fmaf(normalised, weights[i] + problem.weight_offset, Types::kGates ? -0.0f : biases[i]);
      return kFinish == Finish::to_float8 ? result * per_scale : result;
    });
  }

  /// Calls `body` with the cheapest `Finish` that serves, as a constant.
  template <bool kHasFloat8, class Body>
  static SUREKERN_DEVICE void dispatch_finish(const NormPlan& plan, bool any_is_rough, Body body) {
    if (plan.finish == Finish::scales && !any_is_rough) return body(FinishOf<Finish::scales>{});
    if constexpr (!Types::kGates) {
      if (plan.finish == Finish::shifts && !any_is_rough) return body(FinishOf<Finish::shifts>{});
      if constexpr (kHasFloat8) {
        if (plan.finish == Finish::to_float8) return body(FinishOf<Finish::to_float8>{});
      }
    }
    body(FinishOf<Finish::anything>{});
  }

 private:
  template <class Value>
  static SUREKERN_DEVICE Moments moments_of(Value value) {
    Moments moments{value(0), __fmul_rn(value(0), value(0))};
#pragma unroll
    for (int i = 1; i < kCount; ++i)
      moments = {moments.sum + value(i), fmaf(value(i), value(i), moments.squares)};
    if (Types::kGates) moments.sum = 0;
    return moments;
  }

  Totals totals_;
};

}  // namespace surekern::detail::norm
