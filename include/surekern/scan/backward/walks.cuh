// The two walks of the tuned kernels, as scans that the forward pass's schedule can split.
#pragma once

#include "surekern/scan/backward/tuning.h"
#include "surekern/scan/items.cuh"
#include "surekern/scan/join.cuh"

namespace surekern::detail::scan {

/// It writes no state, and its outputs are the gate's gradient.
inline ScanParams walk_of_states(const GradientParams& params, const GpuFacts& gpu) {
  ScanProblem problem = params.problem;
  problem.state_out = {};
  problem.out = params.kernel == ScanKernel::chunked ? params.problem.grad_gate : Strided<4>{};
  ScanParams walk{problem,
                  schedule_for(problem, params.kernel, gpu, params.walk_scratch),
                  true,
                  {params.states, params.errors, params.problem.grad_out}};
  walk.schedule.granule = params.span;
  return walk;
}

/// With the same items.
inline ScanParams walk_of_changes(const GradientParams& params, const ScanParams& of_states) {
  ScanParams walk{params.problem, of_states.schedule, true, {params.changes, params.value_changes, {}}};
  walk.problem.is_reversed = true;
  walk.problem.state = params.problem.state_out;
  walk.problem.state_out = params.shares.entering;
  return walk;
}

}  // namespace surekern::detail::scan
