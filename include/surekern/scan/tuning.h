// Which kernel runs a scan on a GPU, and how it is laid out.
#pragma once

#include "surekern/core/divisor.h"
#include "surekern/cuda/access.h"
#include "surekern/scan/schedule.h"
#include "surekern/scan/trail.h"

namespace surekern::detail::scan {

enum class ScanKernel { recurrent, step, narrow, chunked };

/// Up to this length, a chunk would be mostly padding.
inline constexpr int kMostRecurrentTokens = 4;
inline constexpr int kNarrowEntries = 16, kNarrowChannels = 32, kNarrowThreads = 128;

/// Of a state that the narrow kernel keeps for the backward pass. Three are far finer than a 16-bit x.
SUREKERN_HOST_DEVICE constexpr int kept_entry_bytes(size_t element_bytes) {
  return element_bytes == 2 ? 3 : 4;
}
inline constexpr int kRecurrentThreads = 128, kMostStepThreads = 256;
/// A larger state does not fit a warp's registers.
inline constexpr int kMostChunkedEntries = 128;
inline constexpr int kProducerWarps = 4;
inline constexpr int kFewestStages = 3, kMostStages = 4;

/// Calls `body` with the entries that the chunked kernel's variant has room for, as a constant.
template <class Body>
auto dispatch_chunked_size(int state_size, Body body) {
  return dispatch_size<64, kMostChunkedEntries>(state_size, body);
}

/// Of a block, as many as registers allow.
constexpr int chunked_channels(Rule rule, DType dtype, int entries) {
  return rule == Rule::delta && dtype == DType::float16 && entries > 64 ? 64 : 128;
}

/// That share a channel. With few, a warp's accesses stay whole sectors when channels are contiguous.
constexpr int recurrent_lanes(int entries) { return entries == 16 ? 4 : entries == 256 ? 16 : 8; }
/// Each lane has its share of four channels.
constexpr int channels_of(int threads, int lanes) { return 4 * threads / lanes; }
constexpr int recurrent_channels(int entries) {
  return channels_of(kRecurrentThreads, recurrent_lanes(entries));
}

/// The axis of a state along which four elements are one aligned access.
enum class QuadOrder { none, entries, channels };

inline QuadOrder quad_order(const Strided<4>& array, int columns, int entries) {
  const int bytes = 4 * size_of(array.dtype);
  if (entries % 4 == 0 && array.has_aligned_runs(3, bytes)) return QuadOrder::entries;
  return columns % 4 == 0 && array.has_aligned_runs(2, bytes) ? QuadOrder::channels : QuadOrder::none;
}

/// One token in a 16-bit type, from a state to a state of the same layout, with all accesses whole.
inline bool is_plain_step(const ScanProblem& problem) {
  const auto order_of = [&](const Strided<4>& array) {
    return array ? quad_order(array, problem.head_size, problem.state_size) : QuadOrder::none;
  };
  if (problem.length != 1 || problem.packing || problem.step_slots || problem.slots.has_state ||
      problem.has_resets || problem.v.dtype == DType::float32 ||
      problem.state.dtype != problem.state_out.dtype || order_of(problem.q) != QuadOrder::entries ||
      order_of(problem.k) != QuadOrder::entries)
    return false;
  const QuadOrder order = order_of(problem.state);
  if (order != order_of(problem.state_out) || order == QuadOrder::none) return false;
  if (order == QuadOrder::channels && (problem.rule != Rule::delta || problem.state.strides[3] == 1))
    return false;
  if (problem.rule != Rule::by_entry)
    return problem.head_size % 4 == 0 && problem.state_size > kNarrowEntries;
  return problem.head_size == 1 && problem.group_heads % 4 == 0 && problem.state_size <= kNarrowEntries &&
         problem.A.dtype == DType::float32 && problem.A.has_aligned_runs(1, 16);
}

inline ScanKernel kernel_for_sequences(const ScanProblem& problem) {
  const bool has_usual_steps = problem.step.dtype == problem.v.dtype || problem.step.dtype == DType::float32;
  if (problem.rule != Rule::delta && problem.head_size == 1 && problem.state_size <= kNarrowEntries &&
      has_usual_steps && !problem.has_resets)
    return ScanKernel::narrow;
  const bool has_products = problem.rule != Rule::by_entry && problem.v.dtype != DType::float32;
  return has_products && problem.state_size <= kMostChunkedEntries ? ScanKernel::chunked
                                                                   : ScanKernel::recurrent;
}

/// An invariant scan's kernel depends on its types and sizes alone. An update's two give the same bits.
inline ScanKernel choose_kernel(const ScanProblem& problem) {
  const bool is_short = !problem.is_invariant && problem.length <= kMostRecurrentTokens;
  if (problem.is_update || problem.length == 0 || is_short)
    return is_plain_step(problem) ? ScanKernel::step : ScanKernel::recurrent;
  return kernel_for_sequences(problem);
}

/// Splitting repeats some of the work: in the chunked selective scan under half, and in the delta rule more
/// than all of it. So it pays only from some number of parts on.
inline Schedule schedule_for(const ScanProblem& problem, ScanKernel kernel, const GpuFacts& gpu,
                             void* scratch) {
  const int64_t channels_each = kernel == ScanKernel::narrow ? 160 : 256;
  const int fewest_parts = kernel == ScanKernel::narrow    ? 8
                           : problem.rule == Rule::delta   ? 6
                           : kernel == ScanKernel::chunked ? 3
                                                           : 4;
  return {problem, channels_each * gpu.multiprocessors, fewest_parts, scratch};
}

/// One launch of a scan's kernel.
struct ScanParams {
  ScanProblem problem;
  Schedule schedule;
  /// It finds the parts' transitions, and writes no outputs.
  bool finds_transitions;
  Trail trail = {};

  SUREKERN_HOST_DEVICE int columns() const {
    return finds_transitions ? transition_columns(problem) : problem.head_size;
  }
  SUREKERN_HOST_DEVICE int64_t items() const { return finds_transitions ? schedule.parts : schedule.items; }
};

struct RecurrentPlan {
  int64_t blocks;
  Divisor by_blocks_a_group, by_groups, by_columns;
  /// A, with a state's axes.
  Strided<4> rates;
  QuadOrder state, state_out, part_states, rates_order;
};

inline RecurrentPlan plan_recurrent(const ScanParams& params, int block_channels) {
  const ScanProblem& problem = params.problem;
  const auto order_of = [&](const Strided<4>& array) {
    return quad_order(array, params.columns(), problem.state_size);
  };
  const int blocks_a_group = ceil_div(problem.group_heads * params.columns(), block_channels);
  Strided<4> rates;
  rates.data = problem.A.data;
  rates.dtype = problem.A.dtype;
  rates.strides[1] = problem.A.strides[0];
  rates.strides[3] = problem.A.strides[1];
  return {params.items() * problem.groups * blocks_a_group,
          Divisor(blocks_a_group),
          Divisor(problem.groups),
          Divisor(params.columns()),
          rates,
          order_of(problem.state),
          order_of(problem.state_out),
          order_of(params.schedule.part_states),
          order_of(rates)};
}

struct StepPlan {
  int64_t blocks;
  int threads, block_channels;
  Divisor by_blocks_each, by_head_size, by_group_heads;
};

inline StepPlan plan_step(const ScanProblem& problem, int lanes, bool is_across) {
  // With channels contiguous, wider blocks take whole rows of a state, but only a large batch has enough.
  const bool is_wide = is_across && problem.batch * problem.channels() >= 1 << 16;
  const int threads = is_wide ? kMostStepThreads : kRecurrentThreads,
            block_channels = channels_of(threads, lanes);
  const int blocks_each = ceil_div(problem.channels(), block_channels);
  return {
      problem.batch * blocks_each, threads, block_channels, Divisor(blocks_each), Divisor(problem.head_size),
      Divisor(problem.group_heads)};
}

struct ChunkedPlan {
  /// A block takes these columns of one head, or two heads of up to 64.
  int block_columns, block_heads;
  int blocks_a_head, blocks_a_group;
  int stages;
  int64_t blocks;
  /// Each block with work has a multiprocessor to itself.
  bool are_alone;
  /// Whether 16 bytes can be copied at once, and 8 stored.
  bool copies_wide, stores_wide;
};

/// `shared_bytes(stages)` is what a block needs, and registers allow `resident_blocks`.
template <class SharedBytes>
int chunked_stages(const GpuFacts& gpu, int resident_blocks, SharedBytes shared_bytes) {
  const auto fitting = [&](int stages) {
    return lesser((gpu.shared_bytes_per_block + 1024) / (shared_bytes(stages) + 1024), resident_blocks);
  };
  return fitting(kMostStages) == fitting(kFewestStages) ? kMostStages : kFewestStages;
}

/// All but the stages.
inline ChunkedPlan plan_chunked(const ScanParams& params, const GpuFacts& gpu) {
  const ScanProblem& problem = params.problem;
  ChunkedPlan plan{};
  const auto lay_out = [&](int columns, int heads) {
    plan.block_columns = columns;
    plan.block_heads = heads;
    plan.blocks_a_head = ceil_div(params.columns(), columns);
    plan.blocks_a_group = plan.blocks_a_head * ceil_div(problem.group_heads, heads);
    return int64_t{plan.blocks_a_group} * problem.groups;
  };
  // Columns are independent, so narrower blocks fill more multiprocessors and change no result.
  const int64_t busy_items = params.schedule.parts ? params.items() : problem.sequences;
  const auto has_room = [&](int columns) { return lay_out(columns, 1) * busy_items <= gpu.multiprocessors; };
  const bool pairs_heads = problem.rule == Rule::selective && params.columns() <= 64;
  plan.blocks = params.items() *
                (has_room(32) ? lay_out(32, 1)
                 : has_room(64) || chunked_channels(problem.rule, problem.v.dtype, problem.state_size) == 64
                     ? lay_out(64, 1)
                 : pairs_heads ? lay_out(64, 2)
                               : lay_out(128, 1));
  plan.are_alone = int64_t{plan.blocks_a_group} * problem.groups * busy_items <= gpu.multiprocessors;
  plan.copies_wide = has_whole_accesses(problem.q, problem.state_size, 16) &&
                     has_whole_accesses(problem.k, problem.state_size, 16) &&
                     has_whole_accesses(problem.v, problem.head_size, 16);
  plan.stores_wide = has_whole_accesses(problem.out, problem.head_size, 8);
  return plan;
}

}  // namespace surekern::detail::scan
