// rope's gradients on a GPU. With a weight, a block takes every so-manyth item of the queries or of the keys,
// and a thread keeps its columns' sums in registers.
#pragma once

#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/part_sums.cuh"
#include "surekern/rope/backward/args.h"
#include "surekern/rope/cuda.cuh"

namespace surekern::detail::rope {

/// Adds the rows' sums in order, and leaves them as the block's part of one plane. Its other plane is 0.
template <class Pairs>
SUREKERN_DEVICE void store_part(const Pairs& pairs, const float (&sums)[Pairs::kValues], int plane, int size,
                                float* part) {
  extern __shared__ float of_rows[];
#pragma unroll
  for (int value = 0; value < Pairs::kValues; ++value) {
    if (pairs.has_run(value / Pairs::kRun)) of_rows[threadIdx.y * size + pairs.column(value)] = sums[value];
  }
  __syncthreads();  // every row's sums are written
  for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < size;
       column += blockDim.x * blockDim.y) {
    float sum = 0;
    for (int row = 0; row < blockDim.y; ++row) sum += of_rows[row * size + column];
    part[plane * size + column] = sum;
    part[(1 - plane) * size + column] = 0;
  }
}

/// The first `query_blocks` take the queries.
template <class T, Access kAccess>
__global__ void __launch_bounds__(kRopeMaxThreads, 1)
    rope_gradients_kernel(const __grid_constant__ RopeGradientProblem problem,
                          const __grid_constant__ RopePlan plan, unsigned query_blocks, float* parts) {
  using Pairs = ThreadPairs<T, kAccess>;
  using Head = typename Pairs::template Held<T>;
  constexpr int kHeads = heads_in(kAccess, sizeof(T), 2), kValues = Pairs::kValues;
  const Pairs pairs(problem);
  const int which = blockIdx.x >= query_blocks;
  const Heads& heads = problem.heads[which];
  const int64_t groups = plan.groups[which], items = problem.tokens * groups;
  const int step = (which ? gridDim.x - query_blocks : query_blocks) * blockDim.y;
  wait_for_earlier_kernels();
  const auto weights = pairs.load_weights(heads.weight);
  float sums[kValues] = {};

#pragma unroll 1
  for (int64_t start = (blockIdx.x - which * query_blocks) * blockDim.y; start < items; start += step) {
    const Division item = divide(start + threadIdx.y, groups);
    const Token token = problem.token(item.quotient);
    const int64_t first = item.remainder * kHeads;
    const int count = item.quotient < problem.tokens ? int(lesser<int64_t>(heads.count - first, kHeads)) : 0;
    Head x[kHeads], dy[kHeads];
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      x[head] = pairs.load(problem.inputs[which], token, first + head, head < count);
      dy[head] = pairs.load(heads.in, token, first + head, head < count);
    }
    if (token.index + plan.tokens_ahead < problem.length && plan.tokens_ahead > 0) {
      const Token later{token.sequence, token.index + plan.tokens_ahead};
      pairs.template prefetch<kHeads>(problem.inputs[which], later, first, count);
      pairs.template prefetch<kHeads>(heads.in, later, first, count);
    }
    const auto loaded_angles = pairs.load_angles(token, count > 0);
    float inverses[kHeads], sum_gn[kHeads], g[kHeads][kValues];
    pairs.find_inverse_deviations(x, inverses);
    const auto normalised = [&](int head, int value) { return __fmul_rn(x[head][value], inverses[head]); };

    const auto angles = loaded_angles();
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
#pragma unroll
      for (int value = 0; value < kValues; ++value) {
        const float dn = pairs.turns() ? angles.turn(dy[head], value) : dy[head][value];
        if (head < count) sums[value] = fmaf(dn, normalised(head, value), sums[value]);
        g[head][value] = __fmul_rn(dn, weights[value]);
      }
    }
    Pairs::dot_products(sum_gn, [&](int head, int value) { return g[head][value]; }, normalised);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      const float mean = __fmul_rn(sum_gn[head], fast_reciprocal(float(problem.size)));
      const Head dx = Head::of(
          [&](int value) { return fmaf(normalised(head, value), -mean, g[head][value]) * inverses[head]; });
      if (head < count) pairs.store(dx, heads.out, token, first + head);
    }
  }
  store_part(pairs, sums, which, problem.size, parts + blockIdx.x * 2 * problem.size);
}

template <class T>
Status launch_rope_gradients(const RopeGradientProblem& problem, void* memory, Cuda cuda) {
  const RopePlan plan = plan_rope(problem, sizeof(T), problem.inputs);
  return dispatch_access(plan.access, [&](auto access) -> Status {
    constexpr auto kKernel = rope_gradients_kernel<T, decltype(access)::value>;
    KernelFacts facts;
    SUREKERN_TRY(kernel_facts<kKernel>(facts));
    const GradientBlocks blocks(problem, plan, facts.gpu);
    const PartSums sums = problem.part_sums(blocks.of[0] + blocks.of[1], memory);
    const Grid grid{sums.parts, dim3(plan.lanes, plan.rows), plan.rows * problem.size * int(sizeof(float))};
    SUREKERN_TRY(launch<kKernel>(grid, cuda, problem, plan, unsigned(blocks.of[0]), sums.data));
    return add_parts(sums, cuda);
  });
}

template <class T>
Status turn_heads_backward(const RopeBackwardArgs<T>& args, Cuda cuda) {
  return run_checked(
      args, cuda,
      [cuda](const RopeProblem& problem, auto type) {
        return launch_rope<typename decltype(type)::type>(problem, cuda);
      },
      [&](const RopeGradientProblem& problem, auto type) {
        return launch_rope_gradients<typename decltype(type)::type>(problem, args.workspace.data, cuda);
      });
}

}  // namespace surekern::detail::rope
