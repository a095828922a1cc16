// Soft-capping by a polynomial, for tiles whose scores are well under the cap.
//
// The instruction for tanh takes twice as long as the softmax's exponential, on the same unit, which then
// limits the whole kernel. This form joins the exponential's argument, and leaves that unit alone.
#pragma once

#include "surekern/fmha/hopper/tuning.h"
#include "surekern/fmha/softmax.cuh"

namespace surekern::detail::fmha {

class CapSeries {
 public:
  explicit CapSeries(const AttentionProblem& problem) {
    const double factor = problem.score.cap_factor;
    // The seventh power of the factor must be a float. An invariant call never folds its unit, which keeps
    // it from this: a warp's other rows decide whether the series is used.
    applies_ =
        problem.score.caps && folds_unit(problem) && std::fabs(factor) > 1e-5 && std::fabs(factor) < 1e3;
    if (!applies_) return;
    // tanh(x) / x in powers of x^2, by minimax: within 3e-6 for |x| up to 0.6.
    constexpr double kTerms[] = {1, -0.33319075, 0.13086419, -0.04138779}, kRange = 0.6;
    double scale = factor * problem.score.unit * kLog2E;
    for (int n = 0; n < 4; ++n, scale *= factor * factor) terms_[n] = float(kTerms[n] * scale);
    largest_square_ = float(kRange * kRange / (factor * factor));
  }

  SUREKERN_DEVICE bool applies() const { return applies_; }

  /// From products that need no masking. False, with nothing changed, if the tile must go the long way.
  template <class Scores, class Softmax, class Weights>
  SUREKERN_DEVICE bool try_weighing(const Scores& products, Softmax& softmax, Weights& weights) const {
    // Squares rank as their bits do, and Hopper takes the maximum of three integers in one instruction.
    uint32_t highest = 0, waiting = 0;
    const auto exponent = [&](int i, float offset) {
      const float product = products.values[i], square = product * product;
      if (i % 2) highest = __vimax3_u32(highest, waiting, __float_as_uint(square));
      waiting = __float_as_uint(square);
      const float slope =
          fmaf(fmaf(fmaf(terms_[3], square, terms_[2]), square, terms_[1]), square, terms_[0]);
      return fmaf(product, slope, offset);
    };
    return softmax.try_weighing(weights, exponent,
                                [&] { return highest <= __float_as_uint(largest_square_); });
  }

 private:
  bool applies_;
  float terms_[4] = {}, largest_square_ = 0;
};

}  // namespace surekern::detail::fmha
