// How gated_activation is laid out on a GPU: the rows' pieces end to end, one to a thread.
#pragma once

#include "surekern/activation/args.h"

namespace surekern::detail::activation {

inline constexpr int kGatedThreads = 128;

struct GatedPlan {
  /// Every piece is a whole, aligned chunk in every array.
  bool is_aligned;
  int64_t pieces_per_row, pieces;
};

inline GatedPlan plan_gated(const GatedProblem& problem) {
  const int count = 16 / size_of(problem.arrays[GatedProblem::kGate].dtype);
  bool is_aligned = problem.width % count == 0;
  for (int number = 0; number < GatedProblem::kArrays; ++number) {
    const Strided<1>& array = problem.arrays[number];
    is_aligned &= !array || problem.rows.has_aligned_pieces(number, array, count);
  }
  const int64_t per_row = ceil_div<int64_t>(problem.width + (is_aligned ? 0 : count - 1), count);
  return {is_aligned, per_row, per_row * problem.rows.count};
}

}  // namespace surekern::detail::activation
