// The sampling kernel: one block or cluster a row, from raw logits to a token or probabilities.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/topp/row.cuh"
#include "surekern/topp/sampler.h"

namespace surekern::detail::topp {

template <class T, bool kDraws>
__global__ void __launch_bounds__(kSamplingThreads, 1)
    sampling_kernel(const __grid_constant__ SamplingProblem problem,
                    const __grid_constant__ SamplingPlan plan, int64_t first_row) {
  __shared__ struct {
    SamplingShared row;
    // Needed only now and then, so they stay out of the registers.
    RowSettings settings;
    SamplingProblem::Offsets offsets;
  } fixed_memory;
  alignas(16) extern __shared__ uint64_t planned_memory[];
  auto& [shared, settings, offsets] = *held_in_register(&fixed_memory);

  const auto index = [&] { return first_row + (blockIdx.x >> (__ffs(plan.blocks_per_row) - 1)); };
  const auto located = problem.rows.locate(index());
  GpuRow<T> row(problem, plan, problem.row<const T>(SamplingProblem::kLogits, located), shared,
                held_in_register(planned_memory));
  const Cluster& cluster = row.exchange.cluster;
  wait_for_earlier_kernels();
  row.start_reading();
  const RowSettings own_settings = problem.settings(index(), located);
  if (threadIdx.x == 0) {
    offsets = located;
    settings = own_settings;
  }
  const float column_highest = row.read(own_settings.temperature);
  // A slot named twice may change meanwhile, and blocks that disagreed would wait for each other forever.
  if (problem.state.slots > 0 && threadIdx.x == 0 && cluster.rank > 0) settings = cluster.read(0, settings);
  const float highest = row.exchange.extreme(column_highest, max_or_nan);  // also publishes the settings
  row.ranking = Ranking(highest, settings.temperature, plan.id_bits);

  const bool has_token = settings.valid() && highest > -kInfinity;
  Outcome outcome{};
  if (has_token && !row.apply_to_shortlist(settings, column_highest, outcome)) {
    outcome = apply_filters(row, settings, kDraws, !kDraws || problem.needs_kept_mass());
  }
  if constexpr (kDraws) {
    const Draw draw = has_token ? finish_draw(row, problem, settings, outcome) : Draw{};
    if (cluster.rank == 0 && threadIdx.x == 0) problem.store(offsets, settings, draw);
  } else {
    row.write_probabilities(problem.row<float>(SamplingProblem::kOut, offsets),
                            problem.arrays[SamplingProblem::kOut].strides[0], outcome.cut,
                            has_token ? __fdividef(row.ranking.unit, float(outcome.mass)) : kNaN);
  }
  if (cluster.blocks > 1) cluster.sync();  // no block reads this one's memory any more
}

template <class T, bool kDraws>
Status launch_sampling(const SamplingProblem& problem, Cuda cuda) {
  KernelFacts facts;
  SUREKERN_TRY(kernel_facts<sampling_kernel<T, kDraws>>(facts));
  const SamplingPlan plan = plan_sampling(problem, facts.gpu);
  const int64_t rows_per_launch = kMaxGridBlocks / plan.blocks_per_row;
  for (int64_t first_row = 0; first_row < problem.rows.count; first_row += rows_per_launch) {
    const Grid grid{lesser(rows_per_launch, problem.rows.count - first_row) * plan.blocks_per_row,
                    kSamplingThreads, plan.shared_bytes(), plan.blocks_per_row};
    SUREKERN_TRY(launch<sampling_kernel<T, kDraws>>(grid, cuda, problem, plan, first_row));
  }
  return {};
}

template <bool kDraws, class Args>
Status sample_rows(const Args& args, Cuda cuda) {
  return run_checked(args, cuda, [cuda](const SamplingProblem& problem, auto type) {
    return launch_sampling<typename decltype(type)::type, kDraws>(problem, cuda);
  });
}

/// As many as fit in a launch's 4 KiB of parameters, which need no memory that would outlive the call.
struct SlotSetups {
  static constexpr int kMost = 60;
  SlotSetup slots[kMost];
};

template <class Setups>
__global__ void setup_kernel(const __grid_constant__ SamplerState state,
                             const __grid_constant__ Setups setups) {
  wait_for_earlier_kernels();
  setups.slots[threadIdx.x].store(state);
}

template <class Setups = SlotSetups>
Status store_setups(const SetupArgs& args, Cuda cuda) {
  for (int64_t first = 0; first < args.slots.shape[0]; first += Setups::kMost) {
    const unsigned count = unsigned(lesser<int64_t>(args.slots.shape[0] - first, Setups::kMost));
    Setups setups{};
    for (unsigned number = 0; number < count; ++number) setups.slots[number] = setup_of(args, first + number);
    SUREKERN_TRY(launch<setup_kernel<Setups>>({1, count}, cuda, args.state, setups));
  }
  return {};
}

}  // namespace surekern::detail::topp
