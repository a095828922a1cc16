// How the causal convolution is laid out on a GPU.
#pragma once

#include "surekern/conv1d/args.h"
#include "surekern/cuda/read_ahead.h"
#include "surekern/cuda/spans.h"

namespace surekern::detail::conv1d {

inline constexpr int kConvThreads = 128;
/// Channels a thread, except along time. More make accesses wider, and each costs a filter in registers.
inline constexpr int kConvChannels = 4;
/// Across channels: steps that are loaded together. More keep more loads in flight.
inline constexpr int kConvStepsInFlight = 8;

/// Across channels: the blocks on a multiprocessor that leave a thread registers for its filters and windows.
/// Left to itself, ptxas spills a few to fit one more block.
SUREKERN_HOST_DEVICE constexpr int resident_conv_blocks(int element_bytes, int taps, bool adjacent) {
  return taps > 4 ? 2 : element_bytes == 4 || !adjacent ? 4 : 5;
}

/// Whether each channel's weights are one aligned access, and neighbouring channels' biases too.
inline bool has_whole_filters(const Conv1dProblem& problem, int taps) {
  const DType type = problem.weight.dtype;
  return problem.width == taps && (type == problem.x.dtype || type == DType::float32) &&
         problem.weight.strides[0] == taps && problem.weight.strides[1] == 1 &&
         reinterpret_cast<uintptr_t>(problem.weight.data) % 16 == 0 &&
         (!problem.bias || (problem.bias.dtype == type && problem.bias.has_aligned_runs(0, 16)));
}

/// For rows of x and out that are equally far from 16-byte boundaries, so that chunks can lie on those.
struct AlongTimePlan {
  /// 0 if the arrays must be buffered.
  int64_t threads_per_row;
  int64_t blocks;
  bool has_whole_filters;
  /// If not 0, a block takes this many short rows and stores them as one run, because the chunks that hang
  /// over a row's ends would be many small stores.
  int joined_rows;
  ReadAhead ahead;  ///< Only for joined rows: the other kernels gain nothing.
};

/// Whether both are contiguous in time, with each row as far from a 16-byte boundary in one as in the other.
inline bool rows_lie_alike(const Strided<3>& a, const Strided<3>& b) {
  const uint64_t differences =
      (reinterpret_cast<uintptr_t>(a.data) - reinterpret_cast<uintptr_t>(b.data)) |
      ((a.strides[0] - b.strides[0]) | (a.strides[1] - b.strides[1])) * size_of(a.dtype);
  return a.strides[2] == 1 && b.strides[2] == 1 && (differences & 15) == 0;
}

/// A chunk at a row's end is read whole, which must not leave the array.
inline bool is_whole_chunks(Extent array) { return ((array.first | (array.last + 1)) & 15) == 0; }

/// The most that a row of x touches.
inline int64_t chunks_in_a_row(const Conv1dProblem& problem) {
  const int chunk = 16 / size_of(problem.x.dtype);
  return ceil_div<int64_t>(problem.length + (problem.x.has_aligned_runs(2, 16) ? 0 : chunk - 1), chunk);
}

inline AlongTimePlan plan_along_time(const Conv1dProblem& problem, int taps) {
  const Strided<3>&x = problem.x, &out = problem.out;
  if (problem.length > 1 << 30) return {};  // the kernel counts steps in 32 bits
  if (!rows_lie_alike(x, out) || !is_whole_chunks(problem.x_extent)) return {};

  const int64_t threads_per_row = ceil_div<int64_t>(chunks_in_a_row(problem), kSpanChunks);
  const int64_t rows = problem.batch * problem.channels;
  const auto has_no_gaps = [&](const Strided<3>& array) {
    return (problem.channels == 1 || array.strides[1] == problem.length) &&
           (problem.batch == 1 || array.strides[0] == problem.channels * problem.length);
  };
  constexpr int64_t kMostJoinedThreads = 32;
  const int joined_rows =
      has_no_gaps(out) && !x.has_aligned_runs(2, 16) && threads_per_row <= kMostJoinedThreads
          ? int(kConvThreads / threads_per_row)
          : 0;
  const int64_t blocks = joined_rows ? ceil_div<int64_t>(rows, joined_rows)
                                     : ceil_div<int64_t>(rows * threads_per_row, kConvThreads);
  return {threads_per_row, blocks, has_whole_filters(problem, taps), joined_rows,
          joined_rows && has_no_gaps(x) ? ReadAhead(problem.x_extent, blocks) : ReadAhead()};
}

struct BufferedRowsPlan {
  Spans spans;
  int buffer_bytes;
  int64_t blocks;
  bool has_whole_filters;

  int shared_bytes() const { return kConvThreads / spans.lanes * buffer_bytes; }
};

inline BufferedRowsPlan plan_buffered_rows(const Conv1dProblem& problem, int taps) {
  const int element_bytes = size_of(problem.x.dtype);
  const Spans spans(problem.length, element_bytes);
  const int64_t subwarps = problem.batch * problem.channels * spans.count;
  return {spans, spans.buffer_bytes(16, taps * element_bytes),
          ceil_div<int64_t>(subwarps, kConvThreads / spans.lanes), has_whole_filters(problem, taps)};
}

/// How threads share the channels.
struct ChannelPlan {
  /// Whether a thread's channels are neighbours and one access. Otherwise they are 32 apart, at any stride.
  bool adjacent;
  bool has_whole_filters;
  int64_t threads;
};

inline bool has_adjacent_channels(const Conv1dProblem& problem, const Strided<3>& array) {
  return !array || (problem.channels % kConvChannels == 0 &&
                    array.has_aligned_runs(Conv1dProblem::kChannel, kConvChannels * size_of(array.dtype)));
}

inline ChannelPlan separate_channels(const Conv1dProblem& problem, int taps) {
  return {false, has_whole_filters(problem, taps),
          32 * ceil_div<int64_t>(problem.channels, 32 * kConvChannels)};
}

inline ChannelPlan plan_channels(const Conv1dProblem& problem, int taps, bool with_states) {
  const auto is_adjacent = [&](const Strided<3>& array) { return has_adjacent_channels(problem, array); };
  const bool adjacent = problem.channels % kConvChannels == 0 && is_adjacent(problem.x) &&
                        is_adjacent(problem.out) &&
                        (!with_states || (is_adjacent(problem.state) && is_adjacent(problem.state_out)));
  return adjacent ? ChannelPlan{true, has_whole_filters(problem, taps), problem.channels / kConvChannels}
                  : separate_channels(problem, taps);
}

struct AcrossChannelsPlan {
  ChannelPlan channels;
  int64_t run_steps;
  int64_t runs;
  int64_t blocks;
};

inline AcrossChannelsPlan plan_across_channels(const Conv1dProblem& problem, int taps, const GpuFacts& gpu) {
  AcrossChannelsPlan plan;
  plan.channels = plan_channels(problem, taps, false);
  // A long run re-reads fewer earlier inputs and filters; short ones fill the GPU when there is little work.
  constexpr int64_t kLongestRun = 16, kThreadsToFill = 2048;
  const auto threads_with = [&](int64_t run) {
    return problem.batch * plan.channels.threads * ceil_div(problem.length, run);
  };
  plan.run_steps = plan.channels.adjacent ? kLongestRun : kConvStepsInFlight;
  while (plan.run_steps > kConvStepsInFlight &&
         threads_with(plan.run_steps) < gpu.multiprocessors * kThreadsToFill) {
    plan.run_steps /= 2;
  }
  plan.runs = ceil_div(problem.length, plan.run_steps);
  plan.blocks = ceil_div<int64_t>(threads_with(plan.run_steps), kConvThreads);
  return plan;
}

/// The first blocks own the sequences' ends. The others fill what is left of blank sequences: each looks at
/// 32 sequences, and takes one of `slices` parts of every blank one.
struct EndsPlan {
  ChannelPlan channels;
  int64_t steps;
  /// About how many blocks should fill. 0 if no sequence has anything left to fill.
  int filling_blocks;
  int64_t owner_blocks, slices, blocks;

  /// The plan for only the first so many sequences.
  SUREKERN_HOST_DEVICE EndsPlan for_first(int64_t sequences) const {
    EndsPlan plan = *this;
    const int64_t groups = ceil_div<int64_t>(sequences, 32);
    plan.owner_blocks = ceil_div<int64_t>(sequences * channels.threads, kConvThreads);
    plan.slices = groups > 0 && groups < filling_blocks ? filling_blocks / int(groups) : 1;
    plan.blocks = plan.owner_blocks + (filling_blocks ? groups * plan.slices : 0);
    return plan;
  }
};

inline EndsPlan plan_ends(const Conv1dProblem& problem, int taps, const GpuFacts& gpu) {
  const int filling_blocks = problem.has_body() && problem.may_be_blank() ? 2 * gpu.multiprocessors : 0;
  const EndsPlan plan{plan_channels(problem, taps, true), problem.end_steps(), filling_blocks, 0, 0, 0};
  return plan.for_first(problem.sequence_count());
}

/// The states that the kernel for one step of decoding is compiled for.
inline constexpr int kShortestStepState = 2, kLongestStepState = 4;

enum class StepLayout { none, entries_contiguous, channels_contiguous };

inline StepLayout step_layout(const Conv1dProblem& problem) {
  const bool is_one_step = problem.is_update && problem.length == 1 && !problem.rewind &&
                           problem.width <= 4 && problem.state_length >= kShortestStepState &&
                           problem.state_length <= kLongestStepState;
  if (!is_one_step || !problem.state || !plan_channels(problem, 4, false).adjacent) return StepLayout::none;
  if (has_adjacent_channels(problem, problem.state)) return StepLayout::channels_contiguous;
  Strided<3> rows = problem.state;
  rows.strides[Conv1dProblem::kChannel] = 0;
  const bool is_flat = problem.state.strides[Conv1dProblem::kChannel] == problem.state_length &&
                       rows.has_aligned_runs(Conv1dProblem::kTime, kConvChannels * size_of(rows.dtype));
  return is_flat ? StepLayout::entries_contiguous : StepLayout::none;
}

}  // namespace surekern::detail::conv1d
