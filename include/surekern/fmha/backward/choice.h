// Which kernel finds attention's gradients on a given GPU.
#pragma once

#include "surekern/fmha/backward/hopper/tuning.h"
#include "surekern/fmha/backward/portable/tuning.h"

namespace surekern::detail::fmha {

inline TileKernel choose_gradient_kernel(const GradientProblem& problem, AttentionKernel allowed,
                                         const GpuFacts& gpu) {
  if (allowed == AttentionKernel::general || !tensor_cores_serve_gradients(problem))
    return TileKernel::general;
  const bool takes_hopper =
      allowed == AttentionKernel::any && gpu.has_wgmma && hopper_serves_gradients(problem);
  return takes_hopper ? TileKernel::hopper : TileKernel::portable;
}

}  // namespace surekern::detail::fmha
