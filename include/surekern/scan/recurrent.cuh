// The recurrence itself, a token at a time, in float32: for updates, and for whatever no other kernel serves.
//
// A block takes some channels of one group, and keeps their states in registers. It brings a few tokens at a
// time into shared memory: one thread finds each channel's scalars, while others convert q and k.
#pragma once

#include "surekern/cuda/warp.cuh"
#include "surekern/scan/state_blocks.cuh"

namespace surekern::detail::scan {

template <Rule kRule, int kSize>
class RecurrentBlock {
 public:
  static constexpr int kLanes = recurrent_lanes(kSize), kChannels = 4 * kRecurrentThreads / kLanes;
  static constexpr int kTokens = kChannels > 64 ? 4 : 8;
  using Blocks = StateBlocks<kLanes, kSize / kLanes / 4>;
  static constexpr int kEntries = Blocks::kEntries;

  /// Of one token.
  struct alignas(16) Staged {
    float q[kSize], k[kSize];
    /// `weights` are d v, or the delta rule's v. `steps` are d, or its beta.
    float weights[kChannels], steps[kChannels], wholes[kChannels], rests[kChannels];
    /// y = (s . q + skip) * factor
    float skips[kChannels], factors[kChannels];
  };

  struct Shared {
    Staged tokens[kTokens];
    /// Each channel's head and column. Those past the group's last repeat it.
    int2 channels[kChannels];
    Piece piece;
    int item, group, live_channels;
  };

  SUREKERN_DEVICE RecurrentBlock(const ScanParams& params, const RecurrentPlan& plan, Shared& shared)
      : params_(params), problem_(params.problem), plan_(plan), shared_(shared), piece_(shared.piece) {}

  SUREKERN_DEVICE void run() {
    if constexpr (kRule == Rule::by_entry) load_rates();
    typename Blocks::Loading loading;
    if (piece_.from) loading.start(place_in(*piece_.from, piece_.row, order_of(piece_.from)));
    stage(0);
    piece_.from ? state_.finish(loading, piece_.from->dtype, order_of(piece_.from)) : start_empty();
    __syncthreads();
#pragma unroll 1
    for (int64_t token = 0;;) {
      if (token < piece_.length) advance(shared_.tokens[token % kTokens], token);
      const int64_t row = problem_.step_slots          ? problem_.step_slots.integer(piece_.sequence, token)
                          : token + 1 >= piece_.length ? piece_.row_out
                                                       : -1;
      if (piece_.to && row >= 0) state_.store(place_in(*piece_.to, row, order_of(piece_.to)));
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
  static SUREKERN_DEVICE int first_channel() { return fresh_thread_number() / kLanes * 4; }

  SUREKERN_DEVICE QuadOrder order_of(const Strided<4>* states) const {
    return states == &problem_.state       ? plan_.state
           : states == &problem_.state_out ? plan_.state_out
                                           : plan_.part_states;
  }

  SUREKERN_DEVICE BlocksPlace place_in(const Strided<4>& array, int64_t row, QuadOrder order) const {
    const int first = first_channel();
    BlocksPlace place{
        array, order, {}, shared_.live_channels - first, problem_.state_size - Blocks::first_entry()};
    const int64_t common = array.offset(row, 0, 0, Blocks::first_entry());
#pragma unroll
    for (int i = 0; i < 4; ++i)
      place.offsets[i] =
          common + array.offset(0, shared_.channels[first + i].x, shared_.channels[first + i].y);
    return place;
  }

  SUREKERN_DEVICE void load_rates() {
    typename Blocks::Loading loading;
    loading.start(place_in(plan_.rates, 0, plan_.rates_order));
    rates_.finish(loading, plan_.rates.dtype, plan_.rates_order);
  }

  SUREKERN_DEVICE void start_empty() {
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
      const int column = shared_.channels[first_channel() + channel].y;
#pragma unroll
      for (int i = 0; i < kEntries; ++i)
        state_.values[channel][i] =
            kRule == Rule::delta ? empty_state(problem_, column, Blocks::first_entry() + Blocks::entry_of(i))
                                 : 0;
    }
  }

  /// An array's elements for the next tokens, of which an absent one has none.
  template <int kCount>
  struct Run {
    Unconverted elements[kCount];
    DType dtype;

    template <int kRank, class... Ints>
    SUREKERN_DEVICE Run(const Strided<kRank>& array, int count, Ints... indices) : dtype(array.dtype) {
      if (!array) return;
      const int64_t offset = array.offset(indices...);
#pragma unroll
      for (int i = 0; i < kCount && i < count; ++i)
        elements[i] = Unconverted::load(array.data, dtype, offset + i * array.strides[kRank > 1]);
    }

    SUREKERN_DEVICE float operator[](int token) const { return elements[token].value(dtype); }
  };

  SUREKERN_DEVICE void stage(int64_t first) {
    constexpr int kKeyThreads = kChannels < kRecurrentThreads ? 64 : 32;
    const int count = int(lesser<int64_t>(piece_.length - first, kTokens)), thread = fresh_thread_number();
    if (thread >= kRecurrentThreads - kKeyThreads)
      stage_keys<kKeyThreads>(piece_.first + first, count, kRecurrentThreads - 1 - thread);
#pragma unroll 1
    for (int token = 0; thread < kChannels && token < count; token += 2)
      stage_scalars(shared_.tokens + token, piece_.first + first + token, count - token, thread);
  }

  template <int kThreads>
  SUREKERN_DEVICE void stage_keys(int64_t first, int count, int thread) {
    constexpr int kEach = ceil_div(kSize, kThreads);
#pragma unroll 1
    for (int token = 0; token < count; ++token) {
      Unconverted elements[2][kEach];
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const Strided<4>& array = which ? problem_.k : problem_.q;
        const int64_t offset = array.offset(piece_.index, first + token, shared_.group, thread);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          if (thread + i * kThreads < problem_.state_size)
            elements[which][i] =
                Unconverted::load(array.data, array.dtype, offset + i * kThreads * array.strides[3]);
        }
      }
#pragma unroll
      for (int i = 0, entry = thread; i < kEach && entry < kSize; ++i, entry += kThreads) {
        shared_.tokens[token].q[entry] = elements[0][i].value(problem_.q.dtype);
        shared_.tokens[token].k[entry] = elements[1][i].value(problem_.k.dtype);
      }
    }
  }

  /// For up to two tokens.
  SUREKERN_DEVICE void stage_scalars(Staged* staged, int64_t first, int count, int channel) {
    const auto [head, column] = shared_.channels[channel];
    const int64_t index = piece_.index;
    const Run<2> values(problem_.v, column < problem_.head_size ? count : 0, index, first, head, column);
    const Run<2> steps(problem_.step, count, index, first, head);
    const auto extras = kRule == Rule::delta ? Run<2>(problem_.beta, count, index, first, head)
                                             : Run<2>(problem_.gate, count, index, first, head, column);
    const Run<1> rate(problem_.A, kRule == Rule::selective, head),
        skip(problem_.D, kRule != Rule::delta, head, column),
        bias(problem_.dt_bias, kRule != Rule::delta, head);
#pragma unroll
    for (int i = 0; i < 2 && i < count; ++i) {
      float log_decay = steps[i];
      if constexpr (kRule == Rule::delta) {
        staged[i].weights[channel] = values[i];
        staged[i].steps[channel] = extras[i];
      } else {
        const float step = staged[i].steps[channel] = step_size<GpuMath>(problem_, steps[i] + bias[0]);
        if (params_.finds_transitions) step_sum_ += step;
        log_decay = step * rate[0];
        staged[i].weights[channel] = step * values[i];
        staged[i].skips[channel] = problem_.D ? skip[0] * values[i] : 0;
        staged[i].factors[channel] = problem_.gate ? silu(extras[i]) : 1;
      }
      if constexpr (kRule != Rule::by_entry) {
        const Decay<float> decay = Decay<float>::of<GpuMath>(log_decay);
        staged[i].wholes[channel] = decay.whole;
        staged[i].rests[channel] = decay.rest;
      }
    }
  }

  struct Four {
    alignas(16) float of[4];
  };

  static SUREKERN_DEVICE void read_entries(const float* from, float (&entries)[kEntries]) {
#pragma unroll
    for (int i = 0; i < kEntries; i += 4)
      reinterpret_cast<Four&>(entries[i]) =
          reinterpret_cast<const Four&>(from[Blocks::first_entry() + Blocks::entry_of(i)]);
  }

  static SUREKERN_DEVICE float dot(const float (&first)[kEntries], const float (&second)[kEntries]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) sum = fmaf(first[i], second[i], sum);
    return warp_sum(sum, kLanes);
  }

  SUREKERN_DEVICE float norm_factor(const float (&vector)[kEntries]) const {
    return problem_.l2_norm ? inverse_root(dot(vector, vector) + kNormEpsilon) : 1.0f;
  }

  SUREKERN_DEVICE void advance(const Staged& staged, int64_t token) {
    const int first = first_channel();
    const auto four = [&](const float* of_channels) {
      return reinterpret_cast<const Four&>(of_channels[first]);
    };
    const Four weights = four(staged.weights), steps = four(staged.steps), wholes = four(staged.wholes),
               rests = four(staged.rests);
    alignas(16) float k[kEntries], q[kEntries];
    read_entries(staged.k, k);
    const float factor = kRule == Rule::delta ? norm_factor(k) : 1;
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
      auto& state = state_.values[channel];
      Decay<float> decay{wholes.of[channel], rests.of[channel]};
      float weight = weights.of[channel];
      if constexpr (kRule == Rule::delta)
        weight = factor * steps.of[channel] * (weight - decay.apply<GpuMath>(factor * dot(state, k), 0));
#pragma unroll
      for (int i = 0; i < kEntries; ++i) {
        if constexpr (kRule == Rule::by_entry)
          decay = Decay<float>::of<GpuMath>(steps.of[channel] * rates_.values[channel][i]);
        state[i] = decay.apply<GpuMath>(state[i], weight * k[i]);
      }
    }
    if (params_.finds_transitions) return;

    read_entries(staged.q, q);
    float y = 0;
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
      const float sum = dot(state_.values[channel], q);
      if (channel == threadIdx.x % 4) y = sum;
    }
    const int own = first + threadIdx.x % 4;
    y = kRule == Rule::delta ? y * (problem_.scale * norm_factor(q))
                             : (y + staged.skips[own]) * staged.factors[own];
    const auto [head, column] = shared_.channels[own];
    if (threadIdx.x % kLanes < 4 && own < shared_.live_channels)
      problem_.out.set_real(y, piece_.index, piece_.first + token, head, column);
  }

  const ScanParams& params_;
  const ScanProblem& problem_;
  const RecurrentPlan& plan_;
  Shared& shared_;
  const Piece& piece_;
  Blocks state_, rates_;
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
