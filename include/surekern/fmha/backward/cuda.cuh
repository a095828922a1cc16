// Chooses the kernel for attention's gradients.
#pragma once

#include "surekern/fmha/backward/general.cuh"
#include "surekern/fmha/backward/hopper.cuh"
#include "surekern/fmha/backward/portable.cuh"
#include "surekern/fmha/backward/rows.cuh"
#include "surekern/fmha/backward/sinks.cuh"

namespace surekern::detail {

template <class T>
Status launch_passes(GradientProblem& problem, AttentionKernel kernel, void* workspace, Cuda cuda) {
  if constexpr (sizeof(T) == 2) {
    if (kernel != AttentionKernel::general && tensor_cores_serve_gradients(problem)) {
      int* const counters = static_cast<int*>(workspace);
      SUREKERN_TRY(find_row_terms<T>(problem, counters, cuda));
      AttentionScratch scratch;
      SUREKERN_TRY(fill_workspace(problem, {workspace, 0}, 0, false, cuda, scratch));
      bool served = false;
      if (kernel == AttentionKernel::any && hopper_serves_gradients(problem))
        SUREKERN_TRY(launch_hopper_passes<T>(problem, scratch.spans, counters, cuda, served));
      return served ? Status{} : launch_portable_passes<T>(problem, scratch.spans, cuda);
    }
  }
  return launch_general_passes<T>(problem, cuda);
}

template <class T>
Status attend_backward(const AttentionBackwardArgs<T>& args, AttentionKind kind, Cuda cuda) {
  return run_checked(args, kind, cuda, [&](GradientProblem problem, auto type) -> Status {
    using Element = typename decltype(type)::type;
    void* const workspace = args.workspace.data;
    problem.terms = reinterpret_cast<RowTerms*>(static_cast<char*>(workspace) + terms_offset(args, problem));
    SUREKERN_TRY(launch_passes<Element>(problem, args.kernel, workspace, cuda));
    return find_sink_gradients(problem, cuda);
  });
}

}  // namespace surekern::detail
