// Chooses and launches an attention kernel.
#pragma once

#include "surekern/fmha/general.cuh"
#include "surekern/fmha/hopper.cuh"

namespace surekern::detail {

template <class T>
Status launch_general(const AttentionProblem& problem, Cuda cuda) {
  const GeneralPlan plan = plan_general(problem);
  return launch<attention_general_kernel<T>>({plan.blocks, kGeneralThreads}, cuda, problem, plan);
}

/// Falls back to the general kernel on other GPUs, and in programs that were not built for sm_90a.
template <class T, class Tiles>
Status launch_hopper(const AttentionProblem& problem, int* counter, Cuda cuda) {
  KernelFacts facts;
  SUREKERN_TRY(kernel_facts<attention_hopper_kernel<T, Tiles>>(facts));
  if (facts.max_threads < Tiles::kThreads) return launch_general<T>(problem, cuda);

  HopperParams params{{}, {}, {}, problem, plan_hopper(problem, Tiles::kQueries, facts.gpu), nullptr};
  const int64_t batch = problem.batch, keys = problem.k_length, kv_heads = problem.kv_heads;
  SUREKERN_TRY(make_tensor_map(params.q_map, problem.q,
                               {batch, problem.q_length, problem.heads, problem.head_size}, Tiles::kQueries));
  SUREKERN_TRY(
      make_tensor_map(params.k_map, problem.k, {batch, keys, kv_heads, problem.head_size}, Tiles::kKeys));
  SUREKERN_TRY(
      make_tensor_map(params.v_map, problem.v, {batch, keys, kv_heads, problem.value_size}, Tiles::kKeys));
  if (counter && params.plan.items > params.plan.blocks) {
    SUREKERN_TRY(
        cuda_status(cudaMemsetAsync(counter, 0, sizeof *counter, cuda.stream), "clearing the workspace"));
    params.counter = counter;
  }
  const Grid grid{params.plan.blocks, Tiles::kThreads, HopperShared<Tiles>::bytes()};
  return launch<attention_hopper_kernel<T, Tiles>>(grid, cuda, params);
}

template <class T>
Status attend(const AttentionArgs<T>& args, Cuda cuda) {
  return run_checked(args, cuda, [&](const AttentionProblem& problem, auto type) {
    using Element = typename decltype(type)::type;
    if constexpr (sizeof(Element) == 2) {
      if (hopper_serves(problem)) {
        int* counter = workspace_bytes(args, cuda) ? static_cast<int*>(args.workspace.data) : nullptr;
        if (greater(problem.head_size, problem.value_size) > 64) {
          return launch_hopper<Element, HopperTiles<128, 2>>(problem, counter, cuda);
        }
        return prefers_three_consumers(problem)
                   ? launch_hopper<Element, HopperTiles<64, 3>>(problem, counter, cuda)
                   : launch_hopper<Element, HopperTiles<64, 2>>(problem, counter, cuda);
      }
    }
    return launch_general<Element>(problem, cuda);
  });
}

}  // namespace surekern::detail
