// How process_logits is laid out on a GPU: a block takes a slice of one row's ids.
#pragma once

#include "surekern/topp/process/problem.h"

namespace surekern::detail::topp {

inline constexpr int kProcessThreads = 192;
/// An id within a slice has 16 bits.
inline constexpr int kMostSliceIds = 1 << 16;

/// How many fit on a multiprocessor.
constexpr int resident_process_blocks(bool is_sparse) { return is_sparse ? 6 : 5; }

struct ProcessPlan {
  int slices;
  int slice_ids;  ///< A multiple of 32.
};

/// Every block reads its row's whole history, so there are only as many as keep the GPU busy. Those that
/// stream come in several waves, so that some stream while others read histories.
inline ProcessPlan plan_process(const ProcessProblem& problem, const GpuFacts& gpu) {
  constexpr int kLeastSliceIds = 4096;
  const int waves = problem.is_sparse() ? 1 : 2;
  const int64_t wanted =
      waves * resident_process_blocks(problem.is_sparse()) * gpu.multiprocessors / problem.rows.count;
  const int slices = greater(int(lesser<int64_t>(wanted, problem.vocabulary / kLeastSliceIds)),
                             ceil_div(problem.vocabulary, kMostSliceIds));
  const int slice_ids = round_up(ceil_div(problem.vocabulary, slices), 32);
  return {ceil_div(problem.vocabulary, slice_ids), slice_ids};
}

}  // namespace surekern::detail::topp
