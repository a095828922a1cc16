// The second half of the backward pass on the tensor cores. It takes all spans at once, and finds every
// gradient but those of v, the gate and the state.
#pragma once

#include "surekern/scan/backward/chunked/delta_pairs.cuh"
#include "surekern/scan/backward/chunked/scalars.cuh"
#include "surekern/scan/backward/chunked/selective_pairs.cuh"

namespace surekern::detail::scan {

template <Rule kRule, class T>
Status launch_spans(const GradientParams& params, const GpuFacts& gpu, Cuda cuda) {
  const GradientProblem& problem = params.problem;
  const auto are_whole = [](const Strided<4>& first, const Strided<4>& second, int size, int bytes) {
    return has_whole_accesses(first, size, bytes) && has_whole_accesses(second, size, bytes);
  };
  PairPlan plan{
      0, 0,
      are_whole(problem.q, problem.k, problem.state_size, 16) &&
          are_whole(params.gated, kRule == Rule::delta ? params.gated : problem.v, problem.head_size, 16),
      are_whole(problem.grad_q, problem.grad_k, problem.state_size, 8)};
  const Grid by_head{ceil_div<int64_t>(params.spans * problem.heads, kScalarWarps), 32 * kScalarWarps};
  SUREKERN_TRY(launch<prepare_spans_kernel<kRule>>(by_head, cuda, params));
  SUREKERN_TRY(dispatch_chunked_size(problem.state_size, [&](auto entries) {
    if constexpr (kRule == Rule::delta) {
      return launch_delta_pairs<T, decltype(entries)::value>(params, plan, gpu, cuda);
    } else {
      return launch_selective_pairs<T, decltype(entries)::value>(params, plan, gpu, cuda);
    }
  }));
  return launch<step_gradients_kernel<kRule>>(by_head, cuda, params,
                                              kRule == Rule::delta ? 1 : 2 * plan.panels);
}

}  // namespace surekern::detail::scan
