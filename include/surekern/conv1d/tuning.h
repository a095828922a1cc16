// How the causal convolution is laid out on a GPU.
#pragma once

#include "surekern/conv1d/args.h"

namespace surekern::detail {

inline constexpr int kConvThreads = 128;
/// Along time: 16-byte chunks a thread. More share the cost of finding a row and its filter.
inline constexpr int kConvChunks = 4;
/// Across channels: channels a thread. More make accesses wider, and each costs a filter in registers.
inline constexpr int kConvChannels = 4;
/// Across channels: steps that are loaded together. More keep more loads in flight.
inline constexpr int kConvStepsInFlight = 8;

/// Across channels: the blocks on a multiprocessor that leave a thread registers for its filters and windows.
/// Left to itself, ptxas spills a few to fit one more block.
SUREKERN_HOST_DEVICE constexpr int blocks_across_channels(int element_bytes, int taps, int channels) {
  if (channels == 1) return 6;
  return taps > 4 ? 2 : element_bytes == 4 ? 3 : 5;
}

struct AlongTimePlan {
  int64_t threads_per_row;
  int64_t blocks;
};

inline AlongTimePlan plan_along_time(const Conv1dProblem& problem) {
  const int chunk = 16 / size_of(problem.x.dtype);
  const int64_t threads_per_row = ceil_div<int64_t>(problem.length, chunk * kConvChunks);
  return {threads_per_row,
          ceil_div<int64_t>(problem.batch * problem.channels * threads_per_row, kConvThreads)};
}

struct AcrossChannelsPlan {
  /// Whether a thread takes `kConvChannels` channels in one access, rather than one with any stride.
  bool wide;
  int64_t channel_groups;
  int64_t run_steps;
  int64_t runs;
  int64_t blocks;
};

inline AcrossChannelsPlan plan_across_channels(const Conv1dProblem& problem, const GpuFacts& gpu) {
  const int bytes = kConvChannels * size_of(problem.x.dtype);
  AcrossChannelsPlan plan;
  // In an update the state is most of the traffic, and a thread a channel reads it best.
  plan.wide = !problem.is_update && problem.channels % kConvChannels == 0 &&
              problem.x.has_aligned_runs(Conv1dProblem::kChannel, bytes) &&
              problem.out.has_aligned_runs(Conv1dProblem::kChannel, bytes);
  plan.channel_groups = plan.wide ? problem.channels / kConvChannels : problem.channels;

  // A long run re-reads fewer earlier inputs and filters; short ones fill the GPU when there is little work.
  constexpr int64_t kLongestRun = 32, kThreadsToFill = 2048;
  const auto threads_with = [&](int64_t run) {
    return problem.batch * plan.channel_groups * ceil_div(problem.length, run);
  };
  plan.run_steps = kLongestRun;
  while (plan.run_steps > kConvStepsInFlight &&
         threads_with(plan.run_steps) < gpu.multiprocessors * kThreadsToFill) {
    plan.run_steps /= 2;
  }
  if (problem.is_update) plan.run_steps = problem.length;
  plan.runs = ceil_div(problem.length, plan.run_steps);
  plan.blocks = ceil_div<int64_t>(threads_with(plan.run_steps), kConvThreads);
  return plan;
}

}  // namespace surekern::detail
