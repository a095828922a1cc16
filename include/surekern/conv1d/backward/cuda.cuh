// Chooses and launches the kernels for the convolution's gradients.
#pragma once

#include "surekern/conv1d/backward/across_channels.cuh"
#include "surekern/conv1d/backward/along_time.cuh"
#include "surekern/conv1d/backward/args.h"
#include "surekern/cuda/bad_offsets.cuh"
#include "surekern/cuda/part_sums.cuh"
#include "surekern/cuda/state_readers.cuh"

namespace surekern::detail::conv1d {

template <class T>
__global__ void __launch_bounds__(kConvThreads, 4)
    conv_gradient_ends_kernel(const __grid_constant__ ConvGradientProblem problem) {
  const auto [owner, channel] = divide(int64_t{blockIdx.x} * kConvThreads + threadIdx.x, problem.channels);
  wait_for_earlier_kernels();
  if (owner < problem.owners()) problem.finish_ends<T>(owner, channel, channel + 1);
}

template <class T, int kTaps>
Status launch_conv_gradients(ConvGradientProblem problem, char* scratch, Cuda cuda) {
  if (problem.reader_bytes > 0) {
    problem.readers = StateReaders(scratch, problem.slots.rows);
    SUREKERN_TRY(link_readers(problem, cuda));
  }
  const ConvGradientPlan plan = plan_conv_gradients(problem, kTaps);
  const PartSums sums = problem.part_sums(plan.parts, scratch + problem.reader_bytes);
  const bool is_wide = plan.walks_along_time ? plan.time.is_aligned : plan.channels.adjacent;
  SUREKERN_TRY(dispatch_flag(is_wide, [&](auto wide) {
    constexpr bool kWide = decltype(wide)::value && kTaps == 4;
    const Grid grid{plan.blocks, kConvThreads};
    return plan.walks_along_time
               ? launch<conv_time_gradients_kernel<T, kTaps, kWide>>(grid, cuda, problem, plan.time, sums)
               : launch<conv_channel_gradients_kernel<T, kTaps, kWide>>(grid, cuda, problem, plan, sums);
  }));
  SUREKERN_TRY(add_parts(sums, cuda));
  const int64_t blocks = ceil_div<int64_t>(problem.owners() * problem.channels, kConvThreads);
  return launch<conv_gradient_ends_kernel<T>>({blocks, kConvThreads}, cuda, problem);
}

template <class T>
Status convolve_backward(const Conv1dBackwardArgs<T>& args, Cuda cuda) {
  return run_checked(args, cuda, [&](const ConvGradientProblem& problem, auto type, auto taps) -> Status {
    SUREKERN_TRY(launch_conv_gradients<typename decltype(type)::type, decltype(taps)::value>(
        problem, static_cast<char*>(args.workspace.data), cuda));
    return spoil_if_bad(problem.packing, {}, cuda, args.grad_x, args.grad_weight, args.grad_bias,
                        args.grad_state);
  });
}

}  // namespace surekern::detail::conv1d
