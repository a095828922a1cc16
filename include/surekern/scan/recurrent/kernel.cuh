// The recurrence itself, a token at a time, in float32: for whatever no other kernel serves.
//
// A block takes some channels of one group, and keeps their states in registers. It brings a few tokens at a
// time into shared memory: one thread finds each channel's scalars, while others convert q and k.
#pragma once

#include "surekern/scan/recurrent/lane.cuh"

namespace surekern::detail::scan {

template <Rule kRule, int kSize>
class RecurrentBlock {
 public:
  using Lane = LaneStates<kRule, kSize>;
  using Blocks = typename Lane::Blocks;
  static constexpr int kChannels = Lane::kChannels, kEntries = Lane::kEntries, kTokens = 4;
  static constexpr int kBuffers = kRule == Rule::by_entry && kSize <= 64 ? 2 : 1;

  /// Of one token.
  struct alignas(16) Staged {
    float q[kSize], k[kSize];
    /// Each channel's TokenScalars.
    float weights[kChannels], steps[kChannels], wholes[kChannels], rests[kChannels];
    float skips[kChannels], factors[kChannels];
  };

  struct Shared {
    /// For the state and, where there is room, one for A.
    typename Blocks::Buffer buffers[kBuffers];
    Staged tokens[kTokens];
    /// Each channel's head and column. Those past the group's last repeat it.
    int2 channels[kChannels];
    Piece piece;
    int item, group, live_channels;
  };

  SUREKERN_DEVICE RecurrentBlock(const ScanParams& params, const RecurrentPlan& plan, Shared& shared)
      : params_(params), problem_(params.problem), plan_(plan), shared_(shared), piece_(shared.piece) {
    lane_.is_across = plan.state == QuadOrder::channels;
  }

  SUREKERN_DEVICE void run() {
    auto &for_state = shared_.buffers[0], &for_rates = shared_.buffers[kBuffers - 1];
    const auto finish_rates = [&] {
      lane_.rates.finish_loading(for_rates, plan_.rates.dtype, plan_.rates_order);
    };
    if constexpr (kRule == Rule::by_entry)
      for_rates.start_loading(place_in(plan_.rates, 0, plan_.rates_order));
    if constexpr (kRule == Rule::by_entry && kBuffers == 1) finish_rates();
    if (piece_.from) for_state.start_loading(place_in(piece_.from, piece_.row, order_of(plan_.state)));
    stage(0);
    if constexpr (kBuffers == 2) finish_rates();
    piece_.from ? lane_.state.finish_loading(for_state, piece_.from.dtype, order_of(plan_.state))
                : start_empty();
    __syncthreads();
#pragma unroll 1
    for (int64_t token = 0;;) {
      if (token < piece_.length) advance(shared_.tokens[token % kTokens], token);
      const int64_t row = problem_.step_slots          ? problem_.step_slots.integer(piece_.sequence, token)
                          : token + 1 >= piece_.length ? piece_.row_out
                                                       : -1;
      if (piece_.to && row >= 0)
        lane_.state.store(place_in(piece_.to, row, order_of(plan_.state_out)), for_state);
      if (++token >= piece_.length) break;
      if (token % kTokens != 0) continue;
      __syncthreads();
      stage(token);
      __syncthreads();
    }
    if (kRule == Rule::delta || !params_.finds_transitions || int(threadIdx.x) >= shared_.live_channels)
      return;
    const auto [head, column] = shared_.channels[threadIdx.x];
    if (column == 0)
      params_.schedule.step_sums[int64_t{shared_.item} * problem_.heads + head] = float(step_sum_);
  }

 private:
  SUREKERN_DEVICE QuadOrder order_of(QuadOrder of_whole) const {
    return piece_.is_part ? plan_.part_states : of_whole;
  }

  SUREKERN_DEVICE BlocksPlace place_in(const Strided<4>& array, int64_t row, QuadOrder order) const {
    const int first = lane_.first_channel();
    BlocksPlace place{
        array, order, {}, shared_.live_channels - first, problem_.state_size - lane_.first_entry()};
    const int64_t common = array.offset(row, 0, 0, lane_.first_entry());
#pragma unroll
    for (int i = 0; i < 4; ++i)
      place.offsets[i] =
          common + array.offset(0, shared_.channels[first + i].x, shared_.channels[first + i].y);
    return place;
  }

  SUREKERN_DEVICE void start_empty() {
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
      const int column = shared_.channels[lane_.first_channel() + channel].y;
#pragma unroll
      for (int i = 0; i < kEntries; ++i)
        lane_.state.values[channel][i] =
            kRule == Rule::delta ? empty_state(problem_, column, lane_.first_entry() + Blocks::entry_of(i))
                                 : 0;
    }
  }

  SUREKERN_DEVICE void stage(int64_t first) {
    constexpr int kKeyThreads = kChannels < kRecurrentThreads ? 64 : 32;
    const int count = int(lesser<int64_t>(piece_.length - first, kTokens)), thread = fresh_thread_number();
    if (thread >= kRecurrentThreads - kKeyThreads)
      stage_keys<kKeyThreads>(piece_.first + first, count, kRecurrentThreads - 1 - thread);
    if (thread < kChannels) stage_scalars(piece_.first + first, count, thread);
  }

  template <int kThreads>
  SUREKERN_DEVICE void stage_keys(int64_t first, int count, int thread) {
#pragma unroll 1
    for (int entry = thread; entry < kSize; entry += kThreads) {
      const int tokens = entry < problem_.state_size ? count : 0;
      const Run<kTokens> q(problem_.q, tokens, piece_.index, first, shared_.group, entry),
          k(problem_.k, tokens, piece_.index, first, shared_.group, entry);
#pragma unroll
      for (int i = 0; i < kTokens && i < count; ++i) {
        shared_.tokens[i].q[entry] = q[i];
        shared_.tokens[i].k[entry] = k[i];
      }
    }
  }

  SUREKERN_DEVICE void stage_scalars(int64_t first, int count, int channel) {
    Staged* const staged = shared_.tokens;
    const auto [head, column] = shared_.channels[channel];
    const ChannelInputs<kRule, kTokens> inputs(problem_, piece_.index, first, count, head, column);
#pragma unroll
    for (int i = 0; i < kTokens && i < count; ++i) {
      TokenScalars scalars = TokenScalars::of<kRule>(problem_, inputs, i);
      if (kRule == Rule::selective && problem_.reset_at(piece_.index, first + i))
        scalars.decay = {}, step_sum_ = kResetSteps;
      staged[i].weights[channel] = scalars.weight;
      staged[i].steps[channel] = scalars.step;
      if constexpr (kRule != Rule::delta) {
        if (params_.finds_transitions) step_sum_ += scalars.step;
        staged[i].skips[channel] = scalars.skip;
        staged[i].factors[channel] = scalars.factor;
      }
      if constexpr (kRule != Rule::by_entry) {
        staged[i].wholes[channel] = scalars.decay.whole;
        staged[i].rests[channel] = scalars.decay.rest;
      }
    }
  }

  SUREKERN_DEVICE void read_entries(const float* from, float (&entries)[kEntries]) const {
#pragma unroll
    for (int i = 0; i < kEntries; i += 4)
      reinterpret_cast<Four&>(entries[i]) =
          reinterpret_cast<const Four&>(from[lane_.first_entry() + Blocks::entry_of(i)]);
  }

  SUREKERN_DEVICE void advance(const Staged& staged, int64_t token) {
    const int first = lane_.first_channel();
    const auto four = [&](const float* of_channels) {
      return reinterpret_cast<const Four&>(of_channels[first]);
    };
    const Four weights = four(staged.weights), steps = four(staged.steps), wholes = four(staged.wholes),
               rests = four(staged.rests);
    alignas(16) float k[kEntries], q[kEntries];
    read_entries(staged.k, k);
    lane_.advance(problem_, k, weights, steps, wholes, rests);
    if (params_.finds_transitions) return;

    read_entries(staged.q, q);
    const int own = first + lane_.own_channel();
    const float y = lane_.output(problem_, q, staged.skips[own], staged.factors[own]);
    const auto [head, column] = shared_.channels[own];
    if (lane_.writes_output() && own < shared_.live_channels)
      problem_.out.set_real(y, piece_.index, piece_.first + token, head, column);
  }

  const ScanParams& params_;
  const ScanProblem& problem_;
  const RecurrentPlan& plan_;
  Shared& shared_;
  const Piece& piece_;
  Lane lane_;
  double step_sum_ = 0;
};

template <Rule kRule, int kSize>
__global__ void __launch_bounds__(kRecurrentThreads, kSize < 128               ? 4
                                                     : kRule == Rule::by_entry ? 2
                                                                               : 4)
    recurrent_scan_kernel(const __grid_constant__ ScanParams params,
                          const __grid_constant__ RecurrentPlan plan) {
  using Block = RecurrentBlock<kRule, kSize>;
  __shared__ typename Block::Shared shared;
  const ScanProblem& problem = params.problem;
  const int groups_before = plan.by_blocks_a_group.quotient(blockIdx.x),
            item = plan.by_groups.quotient(groups_before);
  const int group = plan.by_groups.remainder(groups_before),
            first = plan.by_blocks_a_group.remainder(blockIdx.x) * Block::kChannels;
  const int live_channels = lesser(problem.group_heads * params.columns() - first, Block::kChannels);
  if (threadIdx.x < Block::kChannels) {
    const int channel = first + lesser(int(threadIdx.x), live_channels - 1);
    shared.channels[threadIdx.x] = {group * problem.group_heads + int(plan.by_columns.quotient(channel)),
                                    int(plan.by_columns.remainder(channel))};
  }
  const bool finds = threadIdx.x == kRecurrentThreads - 1;
  if (finds) shared.item = item, shared.group = group, shared.live_channels = live_channels;
  wait_for_earlier_kernels();
  if (!__syncthreads_or(finds && shared.piece.find(params, item))) return;
  if (!shared.piece.is_blank) return Block(params, plan, shared).run();
  shared.piece.fill_outputs(problem, group * problem.group_heads * problem.head_size + first, live_channels,
                            kRecurrentThreads);
}

template <Rule kRule>
Status launch_recurrent(const ScanParams& params, Cuda cuda) {
  return dispatch_size<16, 64, 128, 256>(params.problem.state_size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    const RecurrentPlan plan = plan_recurrent(params, RecurrentBlock<kRule, kSize>::kChannels);
    return launch<recurrent_scan_kernel<kRule, kSize>>({plan.blocks, kRecurrentThreads}, cuda, params, plan);
  });
}

}  // namespace surekern::detail::scan
