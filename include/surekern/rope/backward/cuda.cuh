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
    double sum = 0;  // of up to 256 terms in a row
    for (int row = 0; row < blockDim.y; ++row) sum += of_rows[row * size + column];
    part[plane * size + column] = float(sum);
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
  const Deal& deal = plan.deals[which];
  const int step = (which ? gridDim.x - query_blocks : query_blocks) * blockDim.y;
  wait_for_earlier_kernels();
  const auto weights = pairs.load_weights(heads.weight);
  float sums[kValues] = {};

#pragma unroll 1
  for (int64_t start = (blockIdx.x - which * query_blocks) * blockDim.y; start < problem.tokens * deal.items;
       start += step) {
    const auto [number, item] = divide(start + threadIdx.y, deal.items);
    const Token token = problem.token(number);
    const int count = number < problem.tokens ? deal.heads_of(item) : 0;
    typename Pairs::Cursor inputs(pairs, problem.inputs[which], token, item, deal),
        in(pairs, heads.in, token, item, deal), out(pairs, heads.out, token, item, deal);
    Head x[kHeads], dy[kHeads];
    inputs.load(x, count);
    in.load(dy, count);
    const auto angles = pairs.load_angles(pairs.find_angles(token), count > 0)();
#pragma unroll 1
    for (int done = 0;;) {
      inputs.template prefetch<kHeads>(count - done - kHeads);
      in.template prefetch<kHeads>(count - done - kHeads);
      float inverses[kHeads], sum_gn[kHeads], g[kHeads][kValues];
      pairs.find_inverse_deviations(x, inverses);
      const auto normalised = [&](int head, int value) { return __fmul_rn(x[head][value], inverses[head]); };
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
#pragma unroll
        for (int value = 0; value < kValues; ++value) {
          const float dn = pairs.turns() ? angles.turn(dy[head], value) : dy[head][value];
          if (done + head < count) sums[value] = fmaf(dn, normalised(head, value), sums[value]);
          g[head][value] = __fmul_rn(dn, weights[value]);
        }
      }
      Pairs::dot_products(sum_gn, [&](int head, int value) { return g[head][value]; }, normalised);
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        const float mean = __fmul_rn(sum_gn[head], fast_reciprocal(float(problem.size)));
        const Head dx = Head::of(
            [&](int value) { return fmaf(normalised(head, value), -mean, g[head][value]) * inverses[head]; });
        out.store(dx, done + head < count);
      }
      if ((done += kHeads) >= deal.most_heads) break;
      inputs.load(x, count - done);
      in.load(dy, count - done);
    }
  }
  store_part(pairs, sums, which, problem.size, parts + blockIdx.x * 2 * problem.size);
}

template <class T>
Status launch_rope_gradients(const RopeGradientProblem& problem, void* memory, Cuda cuda) {
  GpuFacts gpu;
  SUREKERN_TRY(gpu_facts<RopePlan>(gpu));
  const RopePlan plan = plan_rope(problem, sizeof(T), gpu, problem.inputs);
  const GradientBlocks blocks(problem, plan, gpu);
  const PartSums sums = problem.part_sums(blocks.of[0] + blocks.of[1], memory);
  const Grid grid{sums.parts, dim3(plan.lanes, plan.rows), plan.rows * problem.size * int(sizeof(float))};
  SUREKERN_TRY(dispatch_access(plan.access, [&](auto access) {
    return launch<rope_gradients_kernel<T, decltype(access)::value>>(grid, cuda, problem, plan,
                                                                     unsigned(blocks.of[0]), sums.data);
  }));
  return add_parts(sums, cuda);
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
