// Chooses the scans' kernels, and runs the steps of schedule.h.
#pragma once

#include "surekern/scan/args.h"
#include "surekern/scan/chunked/kernel.cuh"
#include "surekern/scan/items.cuh"
#include "surekern/scan/join.cuh"
#include "surekern/scan/recurrent/kernel.cuh"
#include "surekern/scan/recurrent/step.cuh"
#include "surekern/scan/selective/narrow.cuh"

namespace surekern::detail::scan {

template <class T, Rule kRule>
Status launch_pass(ScanKernel kernel, const ScanParams& params, Cuda cuda) {
  if (kernel == ScanKernel::recurrent) return launch_recurrent<kRule>(params, cuda);
  return dispatch_float<T>(params.problem.v.dtype, [&](auto type) -> Status {
    using Element = typename decltype(type)::type;
    if constexpr (!std::is_same_v<Element, float>) {
      if (kernel == ScanKernel::step) return launch_step<kRule, Element>(params.problem, cuda);
      if constexpr (kRule == Rule::selective) {
        if (kernel == ScanKernel::chunked) return launch_chunked<SelectiveChunk, Element>(params, cuda);
      }
    }
    if constexpr (kRule != Rule::delta) {
      return launch_narrow<Element>(params, cuda);
    } else if constexpr (std::is_same_v<Element, float>) {
      return launch_recurrent<kRule>(params, cuda);
    } else {
      return launch_chunked<DeltaChunk, Element>(params, cuda);
    }
  });
}

template <class T, Rule kRule>
Status scan_on_gpu(const ScanProblem& problem, void* scratch, Cuda cuda) {
  GpuFacts gpu;
  SUREKERN_TRY(gpu_facts<ScanParams>(gpu));
  const ScanKernel kernel = choose_kernel(problem);
  const ScanParams params{problem, schedule_for(problem, kernel, gpu, scratch), true};
  if (problem.packing) SUREKERN_TRY(list_items(params, cuda));
  return run_schedule<kRule>(
      params, cuda, [&](const ScanParams& pass) { return launch_pass<T, kRule>(kernel, pass, cuda); });
}

template <class T, class Args, class Which>
Status scan(const Args& args, Which function, Cuda cuda) {
  return run_checked(args, function, cuda, [&](const ScanProblem& problem, void* scratch) {
    return dispatch_rule(problem, function, [&](auto rule) {
      return scan_on_gpu<T, decltype(rule)::value>(problem, scratch, cuda);
    });
  });
}

}  // namespace surekern::detail::scan
