// The kernel for shared_mask.h.
#pragma once

#include "surekern/fmha/backward/shared_mask.h"
#include "surekern/fmha/backward/sinks.cuh"

namespace surekern::detail::fmha {

/// A block takes an entry.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    shared_mask_gradient_kernel(const __grid_constant__ GradientProblem problem,
                                const __grid_constant__ SharedMaskGradient mask) {
  wait_for_earlier_kernels();
  for (int64_t entry = blockIdx.x; entry < mask.tiles.count(); entry += gridDim.x) {
    const double sum = block_sum<kThreads>(mask.sum(problem, entry, threadIdx.x, kThreads));
    if (threadIdx.x == 0) mask.store(entry, sum);
    __syncthreads();  // the warps' sums are read
  }
}

template <int kMostThreads = 512>
Status find_shared_mask_gradient(const GradientProblem& problem, const SharedMaskGradient& mask, Cuda cuda) {
  return dispatch_flag(mask.tiles.terms() >= kMostThreads, [&](auto has_many_terms) {
    constexpr int kThreads = decltype(has_many_terms)::value ? kMostThreads : 32;
    return launch<shared_mask_gradient_kernel<kThreads>>(
        {lesser(mask.tiles.count(), kMaxGridBlocks), kThreads}, cuda, problem, mask);
  });
}

}  // namespace surekern::detail::fmha
