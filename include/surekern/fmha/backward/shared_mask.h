// The gradient of a mask that is the same for all keys.
//
// The softmax ignores such a term, so a row of dS adds up to the lse's gradient less the sink's. Adding up
// the row itself would leave its rounding errors, where there should be 0.
#pragma once

#include "surekern/fmha/backward/mask_gradient.h"
#include "surekern/fmha/backward/problem.h"

namespace surekern::detail::fmha {

struct SharedMaskGradient {
  Strided<4> gradient;
  /// A tile is an entry, and its terms are queries.
  MaskGradientTiles tiles;

  SharedMaskGradient(const GradientProblem& problem, const AnyOutput& grad_mask)
      : gradient(grad_mask), tiles(problem, grad_mask.shape, 1, 1) {
    tiles.summed[3] = 1;
  }

  /// Of every `step`-th of an entry's terms, from `first` on.
  SUREKERN_HOST_DEVICE double sum(const GradientProblem& problem, int64_t entry, int first, int step) const {
    double total = 0;
    SUREKERN_KEEP_ROLLED
    for (int64_t number = first; number < tiles.terms(); number += step) {
      const auto [index, head, row, key] = tiles.term(entry, number);
      total -= problem.terms_from_lse(index, head, row).delta +
               problem.sink_term(head, index * problem.q_length + row);
    }
    return total;
  }

  SUREKERN_HOST_DEVICE void store(int64_t entry, double total) const {
    const auto [index, head, row, key] = tiles.term(entry, 0);
    gradient.set_real(float(total), index, head, row, key);
  }
};

}  // namespace surekern::detail::fmha
