// The passes over a row, which both norm kernels make in the same way.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/norm/chunk.cuh"
#include "surekern/norm/sums.cuh"

namespace surekern::detail {

/// The thread's row, which may be past the last. Such a thread holds nothing, and still takes part in the
/// sums.
SUREKERN_DEVICE int64_t own_row(const NormPlan& plan) {
  unsigned block;  // read afresh, or what follows from it would be kept in registers throughout
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
  return int64_t{block >> plan.cluster_bits} * blockDim.y + threadIdx.y;
}

/// `part` is the thread's share of the row. `part.load(round, next)` brings a round of it into the registers,
/// starts to bring the next into L2, and returns its moments. A row of several rounds is loaded again for
/// each pass.
template <class Part>
SUREKERN_DEVICE void normalise(const NormProblem& problem, const NormPlan& plan, const Cluster& cluster,
                               int rounds, Part& part) {
  Moments raw{-0.0f, -0.0f};  // which an addition can leave out
  for (int round = 0; round < rounds; ++round) raw = raw + part.load(round, round + 1);
  if (rounds == 1) part.store_totals();
  RowStatistics row(problem, plan.per_column, sum_over_row<0>(raw, cluster));

  const bool any_is_rough = for_any_row(row.is_rough);
  if (__builtin_expect(any_is_rough, 0)) {
    Moments centred{-0.0f, -0.0f};
    for (int round = 0; round < rounds; ++round) {
      if (rounds > 1) part.load(round, round + 1);
      centred = centred + part.centred_moments(row);
    }
    centred = sum_over_row<1>(centred, cluster);
    if (row.is_rough) row.refine(problem, centred);
  }

  // Backwards, because the last rounds are the likeliest to be in L2.
  for (int round = rounds - 1; round >= 0; --round) {
    if (round < rounds - 1) part.load(round, round - 1);
    if (rounds > 1) part.store_totals();  // only now, or in place they would be added again
    part.store_results(row, any_is_rough);
  }
  if (cluster.blocks > 1) cluster.sync();  // no block ends before the others have read its sums
}

}  // namespace surekern::detail
