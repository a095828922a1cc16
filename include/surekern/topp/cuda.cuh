// The sampling kernel: one cluster a row, and one launch from raw logits to a token or to probabilities.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/topp/filters.h"
#include "surekern/topp/row.cuh"

namespace surekern::detail {

template <class T, bool kCached>
__global__ void __launch_bounds__(kSamplingThreads, kCached ? 2 : 1)
    sampling_kernel(const __grid_constant__ SamplingProblem problem, const SamplingPlan plan,
                    int64_t first_row) {
  __shared__ SamplingShared shared;
  extern __shared__ uint4 sampling_slice[];
  // Needed only now and then, so they stay out of the registers.
  __shared__ RowSettings settings;
  __shared__ SamplingProblem::Offsets offsets;

  const int64_t index = first_row + blockIdx.x / plan.blocks_per_row;
  const auto located = problem.rows.locate(index);
  GpuRow<T, kCached> row(problem.row<const T>(SamplingProblem::kLogits, located),
                         problem.arrays[SamplingProblem::kLogits].strides[0], problem.vocabulary, plan,
                         shared, reinterpret_cast<T*>(sampling_slice));
  wait_for_earlier_kernels();
  if (threadIdx.x == 0) {
    offsets = located;
    settings = problem.settings(index, located);
  }
  const float highest = row.load();  // its barriers also publish the settings

  row.ranking = Ranking(highest, settings.temperature, plan.id_bits);
  const bool has_token = settings.valid() && highest > -kInfinity;
  if (problem.draws) {
    const int32_t token = has_token ? draw_token(row, settings) : -1;
    if (row.is_first_thread()) problem.store_token(offsets, token);
  } else {
    const Depth cut = has_token ? find_cut(row, settings) : 0;
    const float scale = has_token ? row.ranking.unit / float(row.weigh(cut)) : kNaN;
    row.write_probabilities(problem.row<float>(SamplingProblem::kOut, offsets),
                            problem.arrays[SamplingProblem::kOut].strides[0], cut, scale);
  }
}

template <class Args>
Status sample_rows(const Args& args, Cuda cuda) {
  return run_checked(args, false, [cuda](const SamplingProblem& problem, auto type) -> Status {
    using T = typename decltype(type)::type;
    KernelFacts facts;
    SUREKERN_TRY(kernel_facts<sampling_kernel<T, true>>(facts));
    const SamplingPlan plan = plan_sampling(problem, facts.gpu);
    const int64_t rows_per_launch = kMaxGridBlocks / plan.blocks_per_row;
    for (int64_t first_row = 0; first_row < problem.rows.count; first_row += rows_per_launch) {
      const Grid grid{lesser(rows_per_launch, problem.rows.count - first_row) * plan.blocks_per_row,
                      kSamplingThreads, plan.shared_bytes, plan.blocks_per_row};
      SUREKERN_TRY(plan.shared_bytes
                       ? launch<sampling_kernel<T, true>>(grid, cuda, problem, plan, first_row)
                       : launch<sampling_kernel<T, false>>(grid, cuda, problem, plan, first_row));
    }
    return {};
  });
}

}  // namespace surekern::detail
