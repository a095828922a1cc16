// Chooses and launches the convolution kernels.
#pragma once

#include "surekern/conv1d/across_channels.cuh"
#include "surekern/conv1d/along_time.cuh"

namespace surekern::detail {

/// A launch of its own, after the outputs: several threads of that kernel read the state which this replaces.
template <class T>
__global__ void __launch_bounds__(kConvThreads)
    conv_state_kernel(const __grid_constant__ Conv1dProblem problem) {
  const Division row = divide(int64_t{blockIdx.x} * kConvThreads + threadIdx.x, problem.channels);
  wait_for_earlier_kernels();
  if (row.quotient < problem.batch) problem.write_state<T>(row.quotient, row.remainder);
}

template <class T, int kTaps>
Status launch_convolution(const Conv1dProblem& problem, Cuda cuda) {
  if (problem.walks_along_time()) {
    const AlongTimePlan plan = plan_along_time(problem);
    return launch<conv_along_time_kernel<T, kTaps>>({plan.blocks, kConvThreads}, cuda, problem, plan);
  }
  KernelFacts facts;
  SUREKERN_TRY(kernel_facts<conv_across_channels_kernel<T, kTaps, 1>>(facts));
  const AcrossChannelsPlan plan = plan_across_channels(problem, facts.gpu);
  const Grid grid{plan.blocks, kConvThreads};
  return plan.wide ? launch<conv_across_channels_kernel<T, kTaps, kConvChannels>>(grid, cuda, problem, plan)
                   : launch<conv_across_channels_kernel<T, kTaps, 1>>(grid, cuda, problem, plan);
}

template <class Args>
Status convolve(const Args& args, Cuda cuda) {
  return run_checked(args, [cuda](const Conv1dProblem& problem, auto type, auto taps) -> Status {
    using T = typename decltype(type)::type;
    if (problem.out) SUREKERN_TRY(launch_convolution<T, decltype(taps)::value>(problem, cuda));
    if (problem.is_update || !problem.state_out) return {};
    const int64_t blocks = ceil_div<int64_t>(problem.batch * problem.channels, kConvThreads);
    return launch<conv_state_kernel<T>>({blocks, kConvThreads}, cuda, problem);
  });
}

}  // namespace surekern::detail
