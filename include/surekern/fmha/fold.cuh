// Folding the sums of two runs of keys into one. Every kernel does it by these very roundings, as invariance
// requires.
#pragma once

#include "surekern/cuda/math.cuh"
#include "surekern/fmha/problem.h"

namespace surekern::detail::fmha {

class Fold {
 public:
  /// `later` becomes the total of both. A run without a key changes nothing.
  SUREKERN_DEVICE Fold(RowTotal earlier, RowTotal& later) {
    const float reference = fmaxf(earlier.reference, later.reference);
    const auto share = [reference](float own) {
      return own == reference ? 1.0f : fast_exp2(__fmul_rn(__fsub_rn(own, reference), kLog2E));
    };
    of_earlier_ = share(earlier.reference);
    of_later_ = share(later.reference);
    later = {reference, (*this)(earlier.sum, later.sum)};
  }

  SUREKERN_DEVICE float operator()(float earlier, float later) const {
    return fmaf(earlier, of_earlier_, __fmul_rn(later, of_later_));
  }

 private:
  float of_earlier_, of_later_;
};

}  // namespace surekern::detail::fmha
