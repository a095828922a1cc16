// How the norms are laid out on a GPU.
#pragma once

#include "surekern/norm/args.h"

namespace surekern::detail {

inline constexpr int kNormMaxThreads = 1024;
/// 16-byte chunks of a row that a thread holds. More keep more loads in flight, and cost registers.
inline constexpr int kNormChunks = 4;

struct NormPlan {
  int threads_per_row;
  int rows_per_block;
  int64_t blocks;
  /// Whether the row stays in registers between the passes, after one wide read.
  bool resident;
};

/// Whether every array can be accessed in whole, aligned chunks, with one type for the weight and the bias.
inline bool has_whole_chunks(const NormProblem& problem, int chunk) {
  if (problem.width % chunk != 0) return false;
  for (int array = 0; array < NormProblem::kArrays; ++array) {
    const Strided<1>& rows = problem.arrays[array];
    if (rows && !(rows.has_aligned_runs(0, 16) && problem.rows.steps_by(array, 16 / size_of(rows.dtype)))) {
      return false;
    }
  }
  for (const Strided<1>& columns : {problem.weight, problem.bias}) {
    const bool usual =
        columns.dtype == problem.arrays[NormProblem::kX].dtype || columns.dtype == DType::float32;
    if (columns && !(usual && columns.has_aligned_runs(0, 16))) return false;
  }
  return !problem.weight || !problem.bias || problem.weight.dtype == problem.bias.dtype;
}

/// `threads_per_row` fixes the order of the sums, so it depends on nothing but the width and x's type.
inline NormPlan plan_norm(const NormProblem& problem) {
  // Smaller blocks leave the GPU waiting for its block scheduler.
  constexpr int kLeastBlockThreads = 128;
  const int chunk = 16 / size_of(problem.arrays[NormProblem::kX].dtype);
  const int64_t wanted = ceil_div<int64_t>(problem.width, chunk * kNormChunks);

  NormPlan plan;
  plan.threads_per_row = wanted <= 32 ? 1 << bits_for(wanted)
                                      : int(lesser<int64_t>(round_up<int64_t>(wanted, 32), kNormMaxThreads));
  plan.rows_per_block = ceil_div(kLeastBlockThreads, plan.threads_per_row);
  plan.blocks = ceil_div<int64_t>(problem.rows.count, plan.rows_per_block);
  // A float32 total beside 16-bit x takes twice the registers, which a full block does not have.
  const bool total_is_wider = problem.total_type() != problem.arrays[NormProblem::kX].dtype;
  plan.resident =
      wanted <= (total_is_wider ? kNormMaxThreads / 2 : kNormMaxThreads) && has_whole_chunks(problem, chunk);
  return plan;
}

}  // namespace surekern::detail
