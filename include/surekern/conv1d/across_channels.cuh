// The body for contiguous channels, and for any strides but contiguous time.
//
// A thread takes a few channels through a run of steps. It re-reads the inputs just before its run, so
// nothing is carried from run to run.
#pragma once

#include "surekern/conv1d/channels.cuh"
#include "surekern/cuda/launch.cuh"

namespace surekern::detail::conv1d {

template <class T, int kTaps, bool kAdjacent>
__global__ void __launch_bounds__(kConvThreads, resident_conv_blocks(sizeof(T), kTaps, kAdjacent))
    conv_across_channels_kernel(const __grid_constant__ Conv1dProblem problem,
                                const AcrossChannelsPlan plan) {
  const Division in_step = divide(int64_t{blockIdx.x} * kConvThreads + threadIdx.x, plan.channels.threads);
  const Division in_batch = divide(in_step.quotient, plan.runs);
  const int64_t index = in_batch.quotient, start = in_batch.remainder * plan.run_steps;
  const Channels<T, kAdjacent> channels(problem, in_step.remainder);
  if (index >= problem.batch || channels.empty()) return;
  const T* x = problem.x.at<const T>(index, channels.first, start);
  wait_for_earlier_kernels();

  static_assert(kTaps <= kConvStepsInFlight, "only a row's first run may have zeros before it");
  const auto earlier = [&](int back) {
    const T* from = start > 0 ? x - back * problem.x.strides[Conv1dProblem::kTime] : nullptr;
    return channels.load({from, problem.x.strides[Conv1dProblem::kChannel]});
  };
  walk<kTaps, kConvStepsInFlight>(problem, channels, plan.channels.has_whole_filters, index, start,
                                  lesser(plan.run_steps, problem.length - start), earlier, [] {});
}

template <class T, int kTaps>
Status launch_across_channels(const Conv1dProblem& problem, Cuda cuda) {
  KernelFacts facts;
  SUREKERN_TRY(kernel_facts<conv_across_channels_kernel<T, kTaps, true>>(facts));
  const AcrossChannelsPlan plan = plan_across_channels(problem, kTaps, facts.gpu);
  return dispatch_flag(plan.channels.adjacent, [&](auto adjacent) {
    return launch<conv_across_channels_kernel<T, kTaps, decltype(adjacent)::value>>(
        {plan.blocks, kConvThreads}, cuda, problem, plan);
  });
}

}  // namespace surekern::detail::conv1d
