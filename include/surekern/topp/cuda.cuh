// The sampling kernel: one block or cluster a row, from raw logits to the result of a task.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/topp/row.cuh"
#include "surekern/topp/tasks.h"

namespace surekern::detail::topp {

template <class T, class Task>
__global__ void __launch_bounds__(kSamplingThreads, 1)
    sampling_kernel(const __grid_constant__ typename Task::Problem problem,
                    const __grid_constant__ SamplingPlan plan, int64_t first_row) {
  __shared__ struct {
    SamplingShared row;
    // Needed only now and then, so it stays out of the registers.
    RowCall call;
  } fixed_memory;
  alignas(16) extern __shared__ uint64_t planned_memory[];
  auto& [shared, call] = *held_in_register(&fixed_memory);

  const auto index = [&] { return first_row + (blockIdx.x >> (__ffs(plan.blocks_per_row) - 1)); };
  const auto located = problem.rows.locate(index());
  GpuRow<T> row(problem, plan, problem.template row<const T>(SamplingProblem::kLogits, located), shared,
                held_in_register(planned_memory));
  const Cluster& cluster = row.exchange.cluster;
  first_row == 0 ? wait_for_earlier_kernels() : start_beside_previous_kernel();
  row.start_reading();
  const RowCall own = Task::call(problem, index(), located);
  if (threadIdx.x == 0) call = own;
  if (!Task::skips(own)) {
    row.template read<Task::kRanksToken>(own.settings.temperature, own.token);
    // A slot named twice may change meanwhile, and blocks that disagreed would wait for each other forever.
    if (problem.state.slots > 0 && threadIdx.x == 0 && cluster.rank > 0)
      call.settings = cluster.read(0, call.settings);
    const float highest = row.highest();  // also publishes the call
    row.ranking = Ranking(highest, call.settings.temperature, plan.id_bits);
    Task::finish(row, problem, call, call.settings.valid() && highest > -kInfinity);
    if (cluster.blocks > 1) cluster.sync();  // no block reads this one's memory any more
  }
  if (first_row > 0 && fresh_block_number() + 1 == gridDim.x) wait_for_earlier_kernels();
}

template <class T, class Task>
Status launch_sampling(const typename Task::Problem& problem, Cuda cuda) {
  KernelFacts facts;
  SUREKERN_TRY(kernel_facts<sampling_kernel<T, Task>>(facts));
  for (int64_t first_row = 0; first_row < problem.rows.count;) {
    const int64_t rows = rows_of_next_launch(problem.rows.count - first_row, problem.vocabulary, facts.gpu);
    const SamplingPlan plan = plan_sampling(problem, rows, facts.gpu);
    const Grid grid{rows * plan.blocks_per_row, kSamplingThreads, plan.shared_bytes(), plan.blocks_per_row};
    SUREKERN_TRY(launch<sampling_kernel<T, Task>>(grid, cuda, problem, plan, first_row));
    first_row += rows;
  }
  return {};
}

/// A thread for each sequence. A template only so that several units may define it.
template <class Problem>
__global__ void close_drafts_kernel(const __grid_constant__ Problem problem) {
  const int64_t sequence = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  wait_for_earlier_kernels();
  if (sequence < problem.drafts.sequences) problem.drafts.close(sequence);
}

template <class Task, class Args>
Status for_each_row(const Args& args, Cuda cuda) {
  return run_checked(args, cuda, [cuda](const typename Task::Problem& problem, auto type) -> Status {
    SUREKERN_TRY(launch_sampling<typename decltype(type)::type, Task>(problem, cuda));
    if constexpr (std::is_same_v<Task, Verification>) {
      return launch<close_drafts_kernel<VerifyProblem>>({ceil_div<int64_t>(problem.drafts.sequences, 64), 64},
                                                        cuda, problem);
    }
    return {};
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
