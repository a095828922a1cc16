// One token with aligned arrays, as in decoding. A lane starts all its loads at once, into registers.
#pragma once

#include "surekern/scan/recurrent/lane.cuh"

namespace surekern::detail::scan {

/// A lane's four channels of a pool of states, or of A: see StateBlocks.
template <class Lane, class Stored, bool kAcross>
class StepBlocks {
 public:
  /// `first` is the lane's first element, and `entries` counts from it.
  SUREKERN_DEVICE StepBlocks(Stored* first, int64_t line_stride, int entries)
      : first_(first), line_stride_(line_stride), entries_(entries) {}

  SUREKERN_DEVICE void start_loading() {
    for_each_quad([&](int line, int quad, Stored* at, bool exists) {
      quads_[line][quad] = exists ? Pack<Stored, 4>::load(at) : Pack<Stored, 4>{};
    });
  }

  SUREKERN_DEVICE void finish_loading(typename Lane::Blocks& blocks) const {
#pragma unroll
    for (int number = 0; number < 16 * kQuads; ++number) {
      const int line = number % 4, i = number / 4 % 4, quad = number / 16;
      element(blocks, line, quad, i) = quads_[line][quad][i];
    }
  }

  SUREKERN_DEVICE void store(typename Lane::Blocks& blocks) const {
    for_each_quad([&](int line, int quad, Stored* at, bool exists) {
      if (exists) Pack<Stored, 4>::of([&](int i) { return element(blocks, line, quad, i); }).store(at);
    });
  }

 private:
  static constexpr int kQuads = Lane::kEntries / 4;

  static SUREKERN_DEVICE float& element(typename Lane::Blocks& blocks, int line, int quad, int i) {
    return kAcross ? blocks.values[i][4 * quad + line] : blocks.values[line][4 * quad + i];
  }

  template <class Body>
  SUREKERN_DEVICE void for_each_quad(Body body) const {
#pragma unroll
    for (int number = 0; number < 4 * kQuads; ++number) {
      const int line = number / kQuads, quad = number % kQuads, entry = Lane::Blocks::entry_of(4 * quad);
      body(line, quad, first_ + (kAcross ? (entry + line) * line_stride_ : line * line_stride_ + entry),
           entry < entries_);
    }
  }

  Stored* first_;
  int64_t line_stride_;
  int entries_;
  Pack<Stored, 4> quads_[4][kQuads];
};

/// A lane's entries of q or k.
template <class Lane, class T>
class StepKeys {
 public:
  SUREKERN_DEVICE StepKeys(const T* first, int entries) {
#pragma unroll
    for (int i = 0; i < Lane::kEntries; i += 4) {
      const int entry = Lane::Blocks::entry_of(i);
      quads_[i / 4] = entry < entries ? Pack<T, 4>::load(first + entry) : Pack<T, 4>{};
    }
  }

  SUREKERN_DEVICE void convert(typename Lane::Entries& entries) const {
#pragma unroll
    for (int i = 0; i < Lane::kEntries; ++i) entries[i] = quads_[i / 4][i % 4];
  }

 private:
  Pack<T, 4> quads_[Lane::kEntries / 4];
};

/// `T` is the type of q, k and v, and `Stored` that of the states.
template <Rule kRule, int kSize, bool kAcross, class T, class Stored>
__global__ void __launch_bounds__(kMostStepThreads, 2)
    step_scan_kernel(const __grid_constant__ ScanProblem problem, const __grid_constant__ StepPlan plan) {
  using Lane = LaneStates<kRule, kSize>;
  // In Mamba-1 a lane's channels are four heads, and otherwise four columns of one.
  constexpr bool kTakesHeads = kRule == Rule::by_entry;
  Lane lane;
  lane.is_across = kAcross;
  const int sequence = plan.by_blocks_each.quotient(blockIdx.x);
  const int wanted = plan.by_blocks_each.remainder(blockIdx.x) * plan.block_channels + lane.first_channel();
  const bool is_live = wanted < problem.channels();
  const int channel = is_live ? wanted : 0, own = lane.own_channel();
  const int head = kTakesHeads ? channel : plan.by_head_size.quotient(channel);
  const int column = kTakesHeads ? 0 : plan.by_head_size.remainder(channel);
  const int own_head = head + (kTakesHeads ? own : 0), own_column = column + (kTakesHeads ? 0 : own);
  const int group = plan.by_group_heads.quotient(head), entry = lane.first_entry();
  const int entries = problem.state_size - entry;
  const auto first_in = [&](const Strided<4>& pool) { return pool.at<Stored>(0, head, column, entry); };
  const auto blocks_in = [&](const Strided<4>& pool, int64_t row) {
    constexpr int kLineAxis = kAcross ? 3 : kTakesHeads ? 1 : 2;
    return StepBlocks<Lane, Stored, kAcross>(first_in(pool) + pool.offset(row), pool.strides[kLineAxis],
                                             entries);
  };
  const auto write_output = [&](float y) {
    if (is_live && lane.writes_output())
      *problem.out.at<T>(sequence, 0, own_head, own_column) = from_float<T>(y);
  };

  const T *first_k = problem.k.at<T>(sequence, 0, group, entry),
          *first_q = problem.q.at<T>(sequence, 0, group, entry);
  touch_parameters(problem);
  wait_for_earlier_kernels_with(first_in(problem.state), first_k, first_q);
  const Slots::Use use = problem.slots.of(sequence);
  if (use.is_padding() || problem.slots.is_out_of_range(use))
    return write_output(use.is_padding() ? 0 : kNaN);
  auto old_state = blocks_in(problem.state, use.row);
  old_state.start_loading();
  StepBlocks<Lane, float, false> rates(problem.A.at<float>(head, entry), problem.A.strides[0], entries);
  if constexpr (kTakesHeads) rates.start_loading();
  const StepKeys<Lane, T> k(first_k, entries), q(first_q, entries);
  __syncthreads();  // or ptxas puts these loads off until the next ones have come
  const ChannelInputs<kRule, 1> inputs(problem, sequence, 0, 1, own_head, own_column);

  const TokenScalars scalars = TokenScalars::of<kRule>(problem, inputs, 0);
  const auto repeated = [](float value) { return Four{{value, value, value, value}}; };
  typename Lane::Entries converted;
  k.convert(converted);
  old_state.finish_loading(lane.state);
  if constexpr (kTakesHeads) rates.finish_loading(lane.rates);
  lane.advance(problem, converted, lane.gather(scalars.weight),
               kTakesHeads ? lane.gather(scalars.step) : repeated(scalars.step),
               repeated(scalars.decay.whole), repeated(scalars.decay.rest));
  if constexpr (kAcross) __syncthreads();  // warps share lines of the state, which are best stored together
  if (is_live) blocks_in(problem.state_out, use.row_out).store(lane.state);
  q.convert(converted);
  write_output(lane.output(problem, converted, scalars.skip, scalars.factor));
}

template <Rule kRule, class T>
Status launch_step(const ScanProblem& problem, Cuda cuda) {
  const auto launch_as = [&](auto size, auto across) {
    return dispatch_same_or_float32<T>(problem.state.dtype, [&](auto stored) {
      constexpr int kSize = decltype(size)::value;
      const StepPlan plan = plan_step(problem, recurrent_lanes(kSize), decltype(across)::value);
      return launch<
          step_scan_kernel<kRule, kSize, decltype(across)::value, T, typename decltype(stored)::type>>(
          {plan.blocks, unsigned(plan.threads)}, cuda, problem, plan);
    });
  };
  if constexpr (kRule == Rule::by_entry) {
    return launch_as(std::integral_constant<int, kNarrowEntries>{}, std::false_type{});
  } else {
    return dispatch_size<64, 128, 256>(problem.state_size, [&](auto size) {
      if constexpr (kRule == Rule::delta) {
        if (problem.state.strides[3] != 1) return launch_as(size, std::true_type{});
      }
      return launch_as(size, std::false_type{});
    });
  }
}

}  // namespace surekern::detail::scan
