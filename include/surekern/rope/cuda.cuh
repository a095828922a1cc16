// rope on a GPU: one launch for the queries and the keys, in the order of the tokens.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/rope/args.h"
#include "surekern/rope/pairs.cuh"

namespace surekern::detail::rope {

template <class T, Access kAccess, bool kNormalises>
__global__ void __launch_bounds__(kRopeMaxThreads, resident_rope_threads(kNormalises) / kRopeMaxThreads)
    rope_kernel(const __grid_constant__ RopeProblem problem, const __grid_constant__ RopePlan plan) {
  using Pairs = ThreadPairs<T, kAccess>;
  using Head = typename Pairs::template Held<T>;
  using Floats = typename Pairs::template Held<float>;
  constexpr int kHeads = heads_in(kAccess, sizeof(T), 1);
  const Pairs pairs(problem);
  const Division place = divide(int64_t{blockIdx.x} * blockDim.y + threadIdx.y, plan.items_per_token());
  const bool is_of_keys = place.remainder >= plan.deals[0].items;
  const Heads& heads = problem.heads[is_of_keys];
  const Deal& deal = plan.deals[is_of_keys];
  const Token token = problem.token(place.quotient);
  const int64_t item = place.remainder - (is_of_keys ? plan.deals[0].items : 0);
  const int count = place.quotient < problem.tokens ? deal.heads_of(item) : 0;
  typename Pairs::Cursor in(pairs, heads.in, token, item, deal), out(pairs, heads.out, token, item, deal);
  const bool normalises = kNormalises && heads.weight;
  const auto addresses = pairs.find_angles(token);
  wait_for_earlier_kernels_with(in.address(), out.address(), addresses.position, addresses.cos,
                                addresses.sin);

  Head held[kHeads];
  in.load(held, count);
  const auto loaded_angles = pairs.load_angles(addresses, count > 0);
  [[maybe_unused]] Floats weights;
  if constexpr (kNormalises) weights = pairs.load_weights(heads.weight);
  const auto angles = loaded_angles();

#pragma unroll 1
  for (int done = 0;;) {
    Head next[kHeads];
    [[maybe_unused]] float inverse_deviations[kHeads];
    if constexpr (kNormalises) {
      in.load(next, count - done - kHeads);  // early, because few of these threads are resident
      pairs.find_inverse_deviations(held, inverse_deviations);
    }
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (!kNormalises && done + head >= count) return;
      Floats values = Floats::of([&](int i) { return held[head][i]; });
      if (normalises)
        values = Floats::of(
            [&](int i) { return __fmul_rn(__fmul_rn(values[i], inverse_deviations[head]), weights[i]); });
      if (pairs.turns()) {
        held[head] = Head::of([&](int i) { return angles.turn(values, i); });
      } else if (normalises) {
        held[head] = Head::of([&](int i) { return values[i]; });
      }
      out.store(held[head], done + head < count);
    }
    done += kHeads;
    // The norm's sums need the whole block.
    if (done >= (kNormalises ? greater(plan.deals[0].most_heads, plan.deals[1].most_heads) : count)) break;
    if (!kNormalises) in.load(next, count - done);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) held[head] = next[head];
  }
}

template <class T>
Status launch_rope(const RopeProblem& problem, Cuda cuda) {
  GpuFacts gpu;
  SUREKERN_TRY(gpu_facts<RopePlan>(gpu));
  const RopePlan plan = plan_rope(problem, sizeof(T), gpu);
  const Grid grid{ceil_div<int64_t>(problem.tokens * plan.items_per_token(), plan.rows),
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
