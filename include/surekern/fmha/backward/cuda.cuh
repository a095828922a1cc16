// Launches the kernel for attention's gradients that choice.h picks.
#pragma once

#include "surekern/fmha/backward/choice.h"
#include "surekern/fmha/backward/general.cuh"
#include "surekern/fmha/backward/hopper/kernel.cuh"
#include "surekern/fmha/backward/portable/kernel.cuh"
#include "surekern/fmha/backward/rows.cuh"
#include "surekern/fmha/backward/sinks.cuh"
#include "surekern/fmha/offsets.cuh"

namespace surekern::detail::fmha {

template <class T>
Status launch_passes(GradientProblem& problem, AttentionKernel allowed, void* workspace, Cuda cuda) {
  if constexpr (sizeof(T) == 2) {
    GpuFacts gpu;
    SUREKERN_TRY(gpu_facts<AttentionBackwardArgs<T>>(gpu));
    if (const TileKernel kernel = choose_gradient_kernel(problem, allowed, gpu);
        kernel != TileKernel::general) {
      int* const counters = static_cast<int*>(workspace);
      SUREKERN_TRY(find_row_terms<T>(problem, counters, cuda));
      Strided<3> spans;
      if (problem.mask) SUREKERN_TRY(find_spans(problem, static_cast<MaskSpan*>(workspace) + 1, cuda, spans));
      return kernel == TileKernel::hopper ? launch_hopper_passes<T>(problem, spans, counters, gpu, cuda)
                                          : launch_portable_passes<T>(problem, spans, gpu, cuda);
    }
  }
  return launch_general_passes<T>(problem, cuda);
}

template <class T>
Status attend_backward(const AttentionBackwardArgs<T>& args, Function function, Cuda cuda) {
  return run_checked(args, function, cuda, [&](GradientProblem problem, auto type) -> Status {
    using Element = typename decltype(type)::type;
    void* const workspace = args.workspace.data;
    problem.terms = reinterpret_cast<RowTerms*>(static_cast<char*>(workspace) + terms_offset(args, problem));
    SUREKERN_TRY(launch_passes<Element>(problem, args.kernel, workspace, cuda));
    SUREKERN_TRY(find_sink_gradients(problem, cuda));
    return spoil_if_offsets_are_bad(args, problem, cuda, args.grad_q, args.grad_k, args.grad_v,
                                    args.grad_sinks);
  });
}

}  // namespace surekern::detail::fmha
