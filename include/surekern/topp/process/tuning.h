// How process_logits is laid out on a GPU: a block takes a slice of one row's ids.
#pragma once

#include "surekern/topp/process/problem.h"

namespace surekern::detail::topp {

inline constexpr int kProcessThreads = 512;
/// Shared memory has two bitmaps of a slice.
inline constexpr int kMostSliceIds = 152 << 10;
inline constexpr int kResidentProcessBlocks = 2;

/// How a block goes through its logits.
enum class Way {
  sparse,   ///< Only to those that are mentioned.
  aligned,  ///< In pieces that are all whole and aligned.
  any,
};

inline Way way_through(const ProcessProblem& problem) {
  const int count = 16 / size_of(problem.arrays[ProcessProblem::kOut].dtype);
  bool is_aligned = problem.vocabulary % count == 0;
  for (const int array : {ProcessProblem::kLogits, ProcessProblem::kOut})
    is_aligned &= problem.rows.has_aligned_pieces(array, problem.arrays[array], count);
  return problem.is_sparse() ? Way::sparse : is_aligned ? Way::aligned : Way::any;
}

struct ProcessPlan {
  int slices;
  int slice_ids;  ///< A multiple of 32.
};

/// Every block reads its row's whole history, so there are only as many as keep the GPU busy. Many rows are
/// cut into more than one wave, so that some blocks use memory while others read histories.
inline ProcessPlan plan_process(const ProcessProblem& problem, const GpuFacts& gpu) {
  constexpr int kLeastSliceIds = 4096;
  const int64_t wave = kResidentProcessBlocks * gpu.multiprocessors, rows = problem.rows.count;
  const int64_t wanted = 2 * rows <= wave ? wave / rows : ceil_div(3 * wave, 2 * rows);
  const int slices = greater(int(lesser<int64_t>(wanted, problem.vocabulary / kLeastSliceIds)),
                             ceil_div(problem.vocabulary, kMostSliceIds));
  const int slice_ids = round_up(ceil_div(problem.vocabulary, slices), 32);
  return {ceil_div(problem.vocabulary, slice_ids), slice_ids};
}

}  // namespace surekern::detail::topp
