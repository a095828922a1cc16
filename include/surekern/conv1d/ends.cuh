// The kernel for the ends of sequences, and for updates: see problem.h.
//
// One thread owns a few channels of a sequence, so nothing else reads or writes their state meanwhile.
#pragma once

#include "surekern/conv1d/channels.cuh"
#include "surekern/cuda/bad_offsets.cuh"
#include "surekern/cuda/warp.cuh"

namespace surekern::detail::conv1d {

template <class T, bool kAdjacent>
SUREKERN_DEVICE void write_state(const Conv1dProblem& problem, const ConvSequence& sequence,
                                 const Channels<T, kAdjacent>& channels) {
  constexpr int kInFlight = 4;
  const int64_t entries = problem.state_length, direction = problem.writes_newest_first(sequence) ? -1 : 1;
  int64_t entry = direction < 0 ? entries - 1 : 0;
#pragma unroll 1
  for (int64_t left = entries; left > 0; left -= kInFlight) {
    typename Channels<T, kAdjacent>::Step steps[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t t = sequence.length - entries + entry + i * direction;
      if (i < left) steps[i] = channels.load(problem.input<T>(sequence, channels.first, t));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, entry += direction) {
      T* to = problem.state_out.at<T>(sequence.row_out, channels.first, entry);
      if (i < left) channels.store(to, problem.state_out.strides[Conv1dProblem::kChannel], steps[i]);
    }
  }
}

/// By a whole block. A blank sequence may be long, so its outputs after the first few are shared out.
template <class T>
SUREKERN_DEVICE void fill_blanks(const Conv1dProblem& problem, const EndsPlan& plan, int64_t number) {
  const Division block = divide(number - plan.owner_blocks, plan.slices);
  const int64_t own = 32 * block.quotient + threadIdx.x % 32;
  const ConvSequence seen = problem.sequence(lesser(own, problem.sequence_count() - 1));
  const bool time_is_inner = problem.out.strides[Conv1dProblem::kTime] == 1;
  for (unsigned blanks = __ballot_sync(
           kWholeWarp, own < problem.sequence_count() && seen.is_blank && seen.length > plan.steps);
       blanks != 0; blanks &= blanks - 1) {
    const auto of_next = [&](auto value) { return __shfl_sync(kWholeWarp, value, __ffs(blanks) - 1); };
    const int64_t steps = of_next(seen.length) - plan.steps;
    T* const out = problem.out.at<T>(of_next(seen.index), 0, of_next(seen.first) + plan.steps);
    const T blank = from_float<T>(of_next(seen.blank));
#pragma unroll 1
    for (int64_t flat = block.remainder * kConvThreads + threadIdx.x; flat < steps * problem.channels;
         flat += plan.slices * kConvThreads) {
      const auto [outer, inner] = divide(flat, time_is_inner ? steps : problem.channels);
      out[time_is_inner ? problem.out.offset(0, outer, inner) : problem.out.offset(0, inner, outer)] = blank;
    }
  }
}

/// By a whole grid, for bad offsets. A new state without slots is a result, and any other is the caller's.
SUREKERN_DEVICE void spoil_results(const Conv1dProblem& problem) {
  fill_with_nan(problem.out, {problem.batch, problem.channels, problem.length});
  if (!problem.slots.are_given() && problem.state_out.data != problem.state.data)
    fill_with_nan(problem.state_out, {problem.sequences, problem.channels, problem.state_length});
}

/// A block's work. It calls `wait()` before it touches global memory.
template <class T, int kTaps, bool kAdjacent, class Wait>
SUREKERN_DEVICE void put_ends_right(const Conv1dProblem& problem, const EndsPlan& plan, int64_t block,
                                    Wait wait) {
  using Step = typename Channels<T, kAdjacent>::Step;
  const Division place = divide(block * kConvThreads + threadIdx.x, plan.channels.threads);
  const Channels<T, kAdjacent> channels(problem, place.remainder);
  wait();
  if (block >= plan.owner_blocks) return fill_blanks<T>(problem, plan, block);
  if (place.quotient >= problem.sequence_count() || channels.empty()) return;

  const ConvSequence sequence = problem.sequence(place.quotient);
  const int64_t steps = lesser(sequence.length, plan.steps);
  if (sequence.is_blank) {
#pragma unroll 1
    for (int64_t t = 0; t < steps; ++t) {
      channels.store(problem.out.at<T>(sequence.index, channels.first, sequence.first + t),
                     problem.out.strides[Conv1dProblem::kChannel],
                     Step::of([&](int) { return sequence.blank; }));
    }
    return;
  }
  const auto earlier = [&](int back) {
    return steps > 0 && back < problem.width
               ? channels.load(problem.input<T>(sequence, channels.first, -back))
               : Step{};
  };
  // The new state replaces the old one, and is made of inputs that an update's outputs may replace.
  walk<kTaps, 4>(problem, channels, plan.channels.has_whole_filters, sequence.index, sequence.first, steps,
                 earlier, [&] {
                   if (problem.state_out) write_state(problem, sequence, channels);
                 });
}

template <class T, int kTaps, bool kAdjacent>
__global__ void __launch_bounds__(kConvThreads, kTaps > 4 ? 2 : 4)
    conv_ends_kernel(const __grid_constant__ Conv1dProblem problem, const __grid_constant__ EndsPlan whole) {
  EndsPlan plan = whole;
  if (problem.packing) {
    wait_for_earlier_kernels();
    if (has_bad_offsets(problem.packing)) return spoil_results(problem);
    // Offsets that were found without a wait end in many empty sequences, which could only store states.
    if (!problem.state_out) plan = whole.for_first(problem.packing.sequence_of(problem.length - 1) + 1);
  }
#pragma unroll 1
  for (int64_t block = blockIdx.x; block < plan.blocks; block += gridDim.x) {
    put_ends_right<T, kTaps, kAdjacent>(problem, plan, block, [&] {
      if (!problem.packing) wait_for_earlier_kernels();
    });
  }
}

template <class T, int kTaps>
Status launch_ends(const Conv1dProblem& problem, Cuda cuda) {
  KernelFacts facts;
  SUREKERN_TRY(kernel_facts<conv_ends_kernel<T, kTaps, true>>(facts));
  const EndsPlan plan = plan_ends(problem, kTaps, facts.gpu);
  const int64_t blocks = problem.packing ? lesser(plan.blocks, kMostCheckingBlocks) : plan.blocks;
  return dispatch_flag(plan.channels.adjacent, [&](auto adjacent) {
    return launch<conv_ends_kernel<T, kTaps, decltype(adjacent)::value>>({blocks, kConvThreads}, cuda,
                                                                         problem, plan);
  });
}

}  // namespace surekern::detail::conv1d
