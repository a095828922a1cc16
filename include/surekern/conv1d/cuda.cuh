// Chooses and launches the convolution kernels.
#pragma once

#include "surekern/conv1d/across_channels.cuh"
#include "surekern/conv1d/along_time.cuh"
#include "surekern/conv1d/ends.cuh"
#include "surekern/conv1d/step.cuh"

namespace surekern::detail {

template <class T, int kTaps>
Status launch_body(const Conv1dProblem& problem, const GpuFacts& gpu, Cuda cuda) {
  if (problem.walks_along_time()) {
    const AlongTimePlan plan = plan_along_time(problem, kTaps);
    if (plan.joined_rows > 0)
      return launch<conv_joined_rows_kernel<T, kTaps>>({plan.blocks, kConvThreads}, cuda, problem, plan);
    if (plan.threads_per_row > 0)
      return launch<conv_along_time_kernel<T, kTaps>>({plan.blocks, kConvThreads}, cuda, problem, plan);
    const StagedRowsPlan staged = plan_staged_rows(problem, kTaps);
    return launch<conv_staged_rows_kernel<T, kTaps>>({staged.blocks, kConvThreads, staged.shared_bytes()},
                                                     cuda, problem, staged);
  }
  const AcrossChannelsPlan plan = plan_across_channels(problem, kTaps, gpu);
  return dispatch_flag(plan.channels.adjacent, [&](auto adjacent) {
    return launch<conv_across_channels_kernel<T, kTaps, decltype(adjacent)::value>>(
        {plan.blocks, kConvThreads}, cuda, problem, plan);
  });
}

template <class T, int kTaps>
Status launch_ends(const Conv1dProblem& problem, const GpuFacts& gpu, Cuda cuda) {
  const EndsPlan plan = plan_ends(problem, kTaps, gpu);
  return dispatch_flag(plan.channels.adjacent, [&](auto adjacent) {
    return launch<conv_ends_kernel<T, kTaps, decltype(adjacent)::value>>({plan.blocks, kConvThreads}, cuda,
                                                                         problem, plan);
  });
}

template <class T, StepLayout kLayout>
Status launch_step(const Conv1dProblem& problem, Cuda cuda) {
  const int64_t blocks_per_row = ceil_div<int64_t>(problem.channels, kConvThreads * kConvChannels);
  return dispatch_size<kShortestStepState, 3, kLongestStepState>(problem.state_length, [&](auto entries) {
    return launch<conv_step_kernel<T, decltype(entries)::value, kLayout>>(
        {problem.batch * blocks_per_row, kConvThreads}, cuda, problem, unsigned(blocks_per_row),
        has_whole_filters(problem, 4));
  });
}

template <class T>
Status convolve(const Convolution& call, Cuda cuda) {
  return run_checked<T>(call, cuda, [cuda](const Conv1dProblem& problem, auto type, auto taps) -> Status {
    using Element = typename decltype(type)::type;
    constexpr int kTaps = decltype(taps)::value;
    if (const StepLayout layout = step_layout(problem); layout != StepLayout::none) {
      return layout == StepLayout::entries_contiguous
                 ? launch_step<Element, StepLayout::entries_contiguous>(problem, cuda)
                 : launch_step<Element, StepLayout::channels_contiguous>(problem, cuda);
    }
    KernelFacts facts;
    SUREKERN_TRY(kernel_facts<conv_ends_kernel<Element, kTaps, true>>(facts));
    if (problem.has_body()) SUREKERN_TRY(launch_body<Element, kTaps>(problem, facts.gpu, cuda));
    return problem.has_ends() ? launch_ends<Element, kTaps>(problem, facts.gpu, cuda) : Status{};
  });
}

}  // namespace surekern::detail
