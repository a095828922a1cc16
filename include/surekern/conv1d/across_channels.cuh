// The convolution kernel for contiguous channels, for updates, and for any other strides.
//
// A thread takes `kWidth` neighbouring channels through a run of steps, with their last inputs in registers.
// In an update a run is the whole sequence, so that thread alone reads and writes those channels' state.
#pragma once

#include "surekern/conv1d/filter.cuh"
#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/pack.cuh"

namespace surekern::detail {

template <class T, int kTaps, int kWidth>
__global__ void __launch_bounds__(kConvThreads, blocks_across_channels(sizeof(T), kTaps, kWidth))
    conv_across_channels_kernel(const __grid_constant__ Conv1dProblem problem,
                                const AcrossChannelsPlan plan) {
  using Step = Pack<T, kWidth>;
  const Division in_step = divide(int64_t{blockIdx.x} * kConvThreads + threadIdx.x, plan.channel_groups);
  const Division in_batch = divide(in_step.quotient, plan.runs);
  const int64_t sequence = in_batch.quotient, channel = in_step.remainder * kWidth;
  const int64_t start = in_batch.remainder * plan.run_steps;
  if (sequence >= problem.batch) return;
  const T* x = problem.x.at<const T>(sequence, channel, start);
  T* out = problem.out.at<T>(sequence, channel, start);
  const int64_t x_stride = problem.x.strides[2], out_stride = problem.out.strides[2];
  int64_t steps_left = lesser(plan.run_steps, problem.length - start);
  wait_for_earlier_kernels();

  Step ahead[kConvStepsInFlight];
#pragma unroll
  for (int step = 0; step < kConvStepsInFlight; ++step) {
    if (step < steps_left) ahead[step] = Step::load(x + step * x_stride);
  }
  Step earlier[kTaps];
#pragma unroll
  for (int tap = 1; tap < kTaps; ++tap) {
    if (start >= kTaps) {
      earlier[tap] = Step::load(x + (tap - kTaps) * x_stride);
    } else {
      earlier[tap] = Step::of(
          [&](int i) { return to_float(problem.input<T>(sequence, channel + i, start + tap - kTaps)); });
    }
  }
  Filter<kTaps> filters[kWidth];
  float windows[kWidth][kTaps];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    filters[i].load(problem, channel + i);
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) windows[i][tap] = earlier[tap][i];
  }
  // After the old state is read, and before `out` overwrites x.
  if (kWidth == 1 && problem.is_update) problem.write_state<T>(sequence, channel);

  for (; steps_left > 0; steps_left -= kConvStepsInFlight) {
    x += kConvStepsInFlight * x_stride;
#pragma unroll
    for (int step = 0; step < kConvStepsInFlight; ++step) {
      if (step >= steps_left) break;
      const Step inputs = ahead[step];
      if (step + kConvStepsInFlight < steps_left) ahead[step] = Step::load(x + step * x_stride);
      Step::of([&](int i) {
#pragma unroll
        for (int tap = 0; tap + 1 < kTaps; ++tap) windows[i][tap] = windows[i][tap + 1];
        windows[i][kTaps - 1] = inputs[i];
        return filters[i].apply(problem, [&](int tap) { return windows[i][tap]; });
      }).store(out);
      out += out_stride;
    }
  }
}

}  // namespace surekern::detail
