// Launches the kernels for attention's gradients that choice.h picks.
#pragma once

#include "surekern/fmha/backward/choice.h"
#include "surekern/fmha/backward/general.cuh"
#include "surekern/fmha/backward/hopper/kernel.cuh"
#include "surekern/fmha/backward/parts.cuh"
#include "surekern/fmha/backward/portable/kernel.cuh"
#include "surekern/fmha/backward/rows.cuh"
#include "surekern/fmha/backward/shared_mask.cuh"
#include "surekern/fmha/backward/sinks.cuh"
#include "surekern/fmha/offsets.cuh"

namespace surekern::detail::fmha {

/// `mask` is its shape.
template <class T>
Status launch_passes(const GradientProblem& problem, const GradientWorkspace& workspace, const Dims& mask,
                     AttentionKernel allowed, Cuda cuda) {
  GpuFacts gpu;
  SUREKERN_TRY(gpu_facts<AttentionBackwardArgs<T>>(gpu));
  const TileKernel kernel = choose_gradient_kernel(problem, allowed, gpu);
  const MaskGradientTiles mask_tiles(problem, mask, kMaskGradientTile, kMaskGradientTile);
  if (kernel == TileKernel::general) return launch_general_passes<T>(problem, mask_tiles, cuda);

  PassParams params{problem, workspace, {}, gradient_access(problem), {}};
  SUREKERN_TRY(find_row_terms<T>(problem, workspace.counters(), cuda));
  if (problem.mask && problem.q_length > 0 && problem.k_length > 0) {
    params.mask_blocks = {problem, workspace.data + workspace.mask_blocks};
    params.mask_blocks.spans = nullptr;
    SUREKERN_TRY(summarise_mask(problem, params.mask_blocks, workspace.counters(), gpu, cuda));
  }
  if constexpr (sizeof(T) == 2) {
    if (kernel == TileKernel::hopper) SUREKERN_TRY(launch_hopper_passes<T>(params, gpu, cuda));
  }
  if (kernel == TileKernel::portable) SUREKERN_TRY(launch_portable_passes<T>(params, gpu, cuda));
  for (int member = 0; member < 2; ++member)
    SUREKERN_TRY(add_gradient_parts(workspace.key_parts[member], workspace.data,
                                    problem.gradient(true, member), cuda));
  if (!problem.grad_mask) return {};
  SUREKERN_TRY(launch_mask_pass<T>(params, mask_tiles, cuda));
  return add_gradient_parts(workspace.mask_parts, workspace.data, problem.grad_mask, cuda);
}

template <class T>
Status attend_backward(const AttentionBackwardArgs<T>& args, Function function, Cuda cuda) {
  return run_checked(args, function, cuda, [&](GradientProblem problem, auto type) -> Status {
    using Element = typename decltype(type)::type;
    const GradientWorkspace workspace = workspace_of(args, problem);
    problem.terms = reinterpret_cast<RowTerms*>(workspace.data + workspace.terms);
    SUREKERN_TRY(launch_passes<Element>(problem, workspace, args.mask.shape, args.kernel, cuda));
    SUREKERN_TRY(find_sink_gradients(problem, cuda));
    if (finds_shared_mask_gradient(args))
      SUREKERN_TRY(find_shared_mask_gradient(problem, {problem, args.grad_mask}, cuda));
    return spoil_if_offsets_are_bad(args, problem, cuda, args.grad_q, args.grad_k, args.grad_v,
                                    args.grad_sinks);
  });
}

}  // namespace surekern::detail::fmha
