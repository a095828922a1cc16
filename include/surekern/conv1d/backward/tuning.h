// How the convolution's gradients are laid out on a GPU.
#pragma once

#include "surekern/conv1d/backward/problem.h"
#include "surekern/conv1d/tuning.h"
#include "surekern/core/divisor.h"

namespace surekern::detail::conv1d {

/// Across channels, a thread's part is a run of this many tokens. A long run re-reads fewer of its
/// neighbours' and leaves fewer sums; short ones fill the GPU when there is little work.
inline int64_t gradient_run_tokens(const ConvGradientProblem& problem) {
  constexpr int64_t kThreadsToFill = 1 << 16;
  const int64_t runs =
      ceil_div<int64_t>(kThreadsToFill * kConvChannels, greater<int64_t>(problem.channels, 1));
  return greater<int64_t>(lesser<int64_t>(ceil_div(problem.tokens(), runs), 256), 16);
}

/// Along time, a warp takes one channel. Its rows' chunks are numbered end to end.
struct TimeGradientsPlan {
  /// Whether chunks lie on 16-byte boundaries, and are one access each. Otherwise they are `kLooseChunk`
  /// steps.
  bool is_aligned;
  bool has_whole_filters;
  int row_chunks, chunks, part_chunks;
  Divisor by_row_chunks;
};

inline constexpr int kLooseChunk = 8;

struct ConvGradientPlan {
  bool walks_along_time;
  TimeGradientsPlan time;
  ChannelPlan channels;
  int64_t run_tokens, parts, blocks;
};

inline ConvGradientPlan plan_conv_gradients(const ConvGradientProblem& problem, int taps) {
  ConvGradientPlan plan{};
  plan.run_tokens = gradient_run_tokens(problem);
  plan.parts = ceil_div(problem.tokens(), plan.run_tokens);
  plan.walks_along_time = problem.walks_along_time() && !problem.packing && problem.out &&
                          problem.length >= kLooseChunk && problem.tokens() < 1 << 30;
  if (!plan.walks_along_time) {
    plan.channels = plan_channels(problem, taps, false);
    // A state is read at any stride, because few steps need it.
    if (taps > 4 || !has_adjacent_channels(problem, problem.grad_out))
      plan.channels = separate_channels(problem, taps);
    plan.blocks = ceil_div<int64_t>(plan.parts * plan.channels.threads, kConvThreads);
    return plan;
  }
  TimeGradientsPlan& time = plan.time;
  time.is_aligned = taps == 4 && !problem.may_be_blank() && rows_lie_alike(problem.x, problem.out) &&
                    rows_lie_alike(problem.x, problem.grad_out) && is_whole_chunks(problem.x_extent) &&
                    is_whole_chunks(problem.grad_out_extent);
  time.has_whole_filters = has_whole_filters(problem, taps);
  time.row_chunks =
      int(time.is_aligned ? chunks_in_a_row(problem) : ceil_div<int64_t>(problem.length, kLooseChunk));
  time.by_row_chunks = Divisor(time.row_chunks);
  time.chunks = int(problem.batch) * time.row_chunks;
  // A part also computes the chunk after its last. The scratch has room for as many parts as there would be
  // runs.
  constexpr int kUsualSteps = 16;
  const int parts = int(lesser<int64_t>(ceil_div(time.chunks, 32 * kUsualSteps), plan.parts));
  time.part_chunks = parts == 1 ? time.chunks : round_up(ceil_div(time.chunks, parts) + 1, 32) - 1;
  plan.parts = ceil_div(time.chunks, time.part_chunks);
  plan.blocks = ceil_div<int64_t>(plan.parts * problem.channels, kConvThreads / 32);
  return plan;
}

/// The readers, and then the part sums.
inline size_t scratch_bytes(const ConvGradientProblem& problem) {
  return problem.reader_bytes +
         sizeof(float) *
             size_t(problem.part_sums(ceil_div(problem.tokens(), gradient_run_tokens(problem))).floats());
}

}  // namespace surekern::detail::conv1d
