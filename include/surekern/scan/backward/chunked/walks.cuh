// The first half of the backward pass on the tensor cores. The chunked kernel walks forward, and keeps the
// state before each span. Then it walks back, which gives dv, and keeps the state's gradient after each span.
// In the delta rule the walks also keep e and du.
#pragma once

#include "surekern/scan/backward/chunked/delta_chunk.cuh"
#include "surekern/scan/backward/chunked/scalars.cuh"
#include "surekern/scan/backward/walks.cuh"
#include "surekern/scan/chunked/kernel.cuh"

namespace surekern::detail::scan {

template <Rule kRule, class T, Walk kWalk>
Status launch_walk(const ScanParams& walk, Cuda cuda) {
  if constexpr (kRule == Rule::delta) {
    return launch_chunked<DeltaTrailChunk, T, kWalk>(walk, cuda);
  } else {
    return launch_chunked<SelectiveChunk, T, kWalk>(walk, cuda);
  }
}

template <Rule kRule, class T>
Status launch_walks(const GradientParams& params, const GpuFacts& gpu, Cuda cuda) {
  const GradientProblem& problem = params.problem;
  const ScanParams of_states = walk_of_states(params, gpu);
  if (problem.packing) SUREKERN_TRY(list_items(of_states, cuda));
  SUREKERN_TRY(run_schedule<kRule>(of_states, cuda, [&](const ScanParams& walk) {
    return launch_walk<kRule, T, Walk::states>(walk, cuda);
  }));
  if constexpr (kRule == Rule::selective) {
    const int64_t threads = params.spans * problem.heads * ceil_div(problem.head_size, 4);
    if (problem.given.gate || problem.given.column_skips)
      SUREKERN_TRY(launch<gating_kernel<T>>({ceil_div<int64_t>(threads, kGatingThreads), kGatingThreads},
                                            cuda, params));
  }
  ScanParams of_changes = walk_of_changes(params, of_states);
  of_changes.problem.v = params.gated;
  of_changes.problem.gate = {};
  if (kRule == Rule::selective) std::swap(of_changes.problem.q, of_changes.problem.k);
  return run_schedule<kRule>(of_changes, cuda, [&](const ScanParams& walk) {
    return launch_walk<kRule, T, Walk::changes>(walk, cuda);
  });
}

}  // namespace surekern::detail::scan
