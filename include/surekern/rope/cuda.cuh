// rope on a GPU: one launch for the queries and the keys, in the order of the tokens.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/rope/args.h"
#include "surekern/rope/pairs.cuh"

namespace surekern::detail::rope {

template <class T, Access kAccess, bool kNormalises>
__global__ void __launch_bounds__(kRopeMaxThreads, 1)
    rope_kernel(const __grid_constant__ RopeProblem problem, const __grid_constant__ RopePlan plan) {
  using Pairs = ThreadPairs<T, kAccess>;
  using Head = typename Pairs::template Held<T>;
  using Floats = typename Pairs::template Held<float>;
  constexpr int kHeads = heads_in(kAccess, sizeof(T), 1);
  const Pairs pairs(problem);
  const Division item =
      divide(int64_t{blockIdx.x} * blockDim.y + threadIdx.y, plan.groups[0] + plan.groups[1]);
  const bool is_of_keys = item.remainder >= plan.groups[0];
  const Heads& heads = problem.heads[is_of_keys];
  const Token token = problem.token(item.quotient);
  const int64_t first = (item.remainder - (is_of_keys ? plan.groups[0] : 0)) * kHeads;
  const int count = item.quotient < problem.tokens ? int(lesser<int64_t>(heads.count - first, kHeads)) : 0;
  wait_for_earlier_kernels();

  Head held[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; ++head)
    held[head] = pairs.load(heads.in, token, first + head, head < count);
  if (token.index + plan.tokens_ahead < problem.length && plan.tokens_ahead > 0)
    pairs.template prefetch<kHeads>(heads.in, {token.sequence, token.index + plan.tokens_ahead}, first,
                                    count);
  [[maybe_unused]] float inverse_deviations[kHeads];
  [[maybe_unused]] Floats weights;
  const auto loaded_angles = pairs.load_angles(token, count > 0);
  if constexpr (kNormalises) {
    pairs.find_inverse_deviations(held, inverse_deviations);
    weights = pairs.load_weights(heads.weight);
  }
  const auto angles = loaded_angles();

#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head >= count) break;
    const bool normalises = kNormalises && heads.weight;
    Floats values = Floats::of([&](int i) { return held[head][i]; });
    if (normalises)
      values = Floats::of(
          [&](int i) { return __fmul_rn(__fmul_rn(values[i], inverse_deviations[head]), weights[i]); });
    if (pairs.turns()) {
      held[head] = Head::of([&](int i) { return angles.turn(values, i); });
    } else if (normalises) {
      held[head] = Head::of([&](int i) { return values[i]; });
    }
    pairs.store(held[head], heads.out, token, first + head);
  }
}

template <class T>
Status launch_rope(const RopeProblem& problem, Cuda cuda) {
  const RopePlan plan = plan_rope(problem, sizeof(T));
  const Grid grid{ceil_div<int64_t>(problem.tokens * (plan.groups[0] + plan.groups[1]), plan.rows),
                  dim3(plan.lanes, plan.rows)};
  return dispatch_access(plan.access, [&](auto access) {
    constexpr Access kAccess = decltype(access)::value;
    return problem.normalises() ? launch<rope_kernel<T, kAccess, true>>(grid, cuda, problem, plan)
                                : launch<rope_kernel<T, kAccess, false>>(grid, cuda, problem, plan);
  });
}

template <class T>
Status turn_heads(const RopeArgs<T>& args, Cuda cuda) {
  return run_checked(args, cuda, [cuda](const RopeProblem& problem, auto type) {
    return launch_rope<typename decltype(type)::type>(problem, cuda);
  });
}

}  // namespace surekern::detail::rope
