// The kernel for one step of decoding, with a short state whose length it knows.
//
// A thread owns a few neighbouring channels of a sequence, and shifts their state in its registers.
#pragma once

#include "surekern/conv1d/filter.cuh"
#include "surekern/cuda/launch.cuh"

namespace surekern::detail::conv1d {

template <class T, int kEntries, StepLayout kLayout>
__global__ void __launch_bounds__(kConvThreads)
    conv_step_kernel(const __grid_constant__ Conv1dProblem problem, unsigned blocks_per_row,
                     bool has_whole_filters) {
  constexpr int kTaps = 4;
  constexpr bool kIsFlat = kLayout == StepLayout::entries_contiguous;
  using Step = Pack<T, kConvChannels>;

  const unsigned number = blockIdx.x / blocks_per_row;
  const int64_t channel =
      (int64_t{blockIdx.x - number * blocks_per_row} * kConvThreads + threadIdx.x) * kConvChannels;
  if (channel >= problem.channels) return;
  const T* x = problem.x.at<const T>(number) + channel;
  T* out = problem.out.at<T>(number) + channel;
  T* state = problem.state.at<T>(0, channel);
  const int64_t pitch = kIsFlat ? kConvChannels : problem.state.strides[Conv1dProblem::kTime];
  wait_for_earlier_kernels_with(x, out, state);

  const Step inputs = Step::load(x);
  const int64_t row = problem.slots.read ? problem.slots.read.integer(number) : number;
  if (uint64_t(row) >= uint64_t(problem.slots.rows)) return Step::filled(row < 0 ? 0 : kNaN).store(out);
  state += problem.state.offset(row);
  Step old[kEntries];
#pragma unroll
  for (int part = 0; part < kEntries; ++part) old[part] = Step::load(state + part * pitch);
  const Filters<T, kTaps, kConvChannels> filters(problem, channel, has_whole_filters);

  // The entry after the state's last is the input.
  const auto entry_of = [&](int i, int entry) {
    const int flat = kIsFlat ? i * kEntries + entry : entry * kConvChannels + i;
    return entry < 0           ? T{}
           : entry == kEntries ? inputs.element(i)
                               : old[flat / kConvChannels].element(flat % kConvChannels);
  };
#pragma unroll
  for (int part = 0; part < kEntries; ++part) {
    Step::of_elements([&](int i) {
      const int flat = part * kConvChannels + i;
      return kIsFlat ? entry_of(flat / kEntries, flat % kEntries + 1) : entry_of(i, part + 1);
    }).store(state + part * pitch);
  }
  Step::of([&](int i) {
    return filters.apply(i, [&](int tap) { return to_float(entry_of(i, kEntries - (kTaps - 1) + tap)); });
  }).store(out);
}

template <class T>
Status launch_step(const Conv1dProblem& problem, StepLayout layout, Cuda cuda) {
  const int64_t blocks_per_row = ceil_div<int64_t>(problem.channels, kConvThreads * kConvChannels);
  return dispatch_flag(layout == StepLayout::entries_contiguous, [&](auto is_flat) {
    constexpr StepLayout kLayout =
        decltype(is_flat)::value ? StepLayout::entries_contiguous : StepLayout::channels_contiguous;
    return dispatch_size<kShortestStepState, 3, kLongestStepState>(problem.state_length, [&](auto entries) {
      return launch<conv_step_kernel<T, decltype(entries)::value, kLayout>>(
          {problem.batch * blocks_per_row, kConvThreads}, cuda, problem, unsigned(blocks_per_row),
          has_whole_filters(problem, 4));
    });
  });
}

}  // namespace surekern::detail::conv1d
