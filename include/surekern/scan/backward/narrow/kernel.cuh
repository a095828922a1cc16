// The gradients of Mamba-1, after the narrow kernel has kept the state before every 32 tokens: see
// ../problem.h.
//
// A block takes 32 channels back through those chunks. It finds the states within eight tokens again, and
// holds them in registers while it walks back through these. The tensor cores add up the channels' shares of
// B and C.
#pragma once

#include "surekern/cuda/mma.cuh"
#include "surekern/scan/backward/narrow/panels.cuh"
#include "surekern/scan/backward/walks.cuh"
#include "surekern/scan/selective/narrow.cuh"

namespace surekern::detail::scan {

template <class T, class Step>
class NarrowGradientBlock : NarrowLane {
 public:
  SUREKERN_DEVICE explicit NarrowGradientBlock(const NarrowLane& lane) : NarrowLane(lane) {}

  SUREKERN_DEVICE void run() {
    int chunk = chunks() - 1;
    NarrowPanels<T, Step> panels(*this);
    const auto first_of = [](int number) { return int64_t{number} * kChunkTokens; };
    panels.start_octets(first_of(greater(chunk, 0)));
    load_channel();
#pragma unroll 1
    for (; chunk >= 0; --chunk) {
      auto inputs = panels.load_inputs(first_of(chunk));
      __syncthreads();  // the last chunk's gradients have left the panels
      if (leads_relay()) shared_.relay.pass_on(chunks() - 1 - chunk);
      panels.fill(inputs, panels.tokens_from(first_of(chunk)));
      __syncthreads();
      panels.multiply();
      __syncwarp();
      if (walk_.finds_transitions) {
        pass_change_back();
        continue;
      }
      walk_back(inputs.state);
      if (leads_relay()) shared_.relay.wait_for(chunks() - chunk);
      __syncthreads();
      panels.store_gradients(first_of(chunk));
    }
    __syncthreads();  // every thread has added its last shares
    if (leads_relay()) shared_.relay.pass_on(chunks());
    store_sums();
  }

 private:
  static constexpr bool kIsExact = !std::is_same_v<T, BFloat16>;
  static constexpr int kRun = 8;

  SUREKERN_DEVICE int chunks() const { return int(ceil_div<int64_t>(piece_.length, kChunkTokens)); }
  SUREKERN_DEVICE bool leads_relay() const { return fresh_thread_number() == 0 && !walk_.finds_transitions; }

  SUREKERN_DEVICE void load_channel() {
    load_quad(entries_of(problem_.A, problem_.A.offset(head())), rates_);
#pragma unroll
    for (int i = 0; i < 4; ++i) rates_[i] = finite_rate(rates_[i] * (kIsExact ? 1 : kLog2E));
    if (piece_.from) load_quad(entries_of(piece_.from, piece_.from.offset(piece_.row, head())), change_);
    skip_ = problem_.D ? problem_.D.real(head()) : 0;
    if (part() == 0) shared_.biases[channel()] = problem_.dt_bias ? problem_.dt_bias.real(head()) : 0;
  }

  SUREKERN_DEVICE Four of_tokens(const Panel& panel, int first, int four) const {
    return Four::load(panel.cells + Panel::place(channel_, first) + 4 * four);
  }
  /// `first` is a multiple of eight, and `token` is counted from there.
  SUREKERN_DEVICE Four keys_of(int which, int first, int token) const {
    return Four::load(shared_.keys[which].cells + Panel::place(first, 4 * part_) + token * Panel::kPitch);
  }

  /// For bfloat16, a decay may be one approximate float.
  SUREKERN_DEVICE auto decay_of(float step, int i) const {
    if constexpr (kIsExact) {
      return Decay<float>::of<GpuMath>(step * rates_[i]);
    } else {
      return fast_exp2(step * rates_[i]);
    }
  }
  static SUREKERN_DEVICE float decayed(float decay, float state, float added) {
    return fmaf(decay, state, added);
  }
  static SUREKERN_DEVICE float decayed(float decay, float state) { return decay * state; }
  static SUREKERN_DEVICE float decayed(Decay<float> decay, float state, float added) {
    return decay.apply<GpuMath>(state, added);
  }
  static SUREKERN_DEVICE float decayed(Decay<float> decay, float state) {
    return decay.times<GpuMath>(state);
  }

  /// Through a run. Calls `see(token, entry, decay)` before each step.
  template <class See>
  SUREKERN_DEVICE void advance(int first, float (&state)[4], See see) const {
#pragma unroll
    for (int four = 0; four < kRun / 4; ++four) {
      const Four steps = of_tokens(shared_.steps, first, four), added = of_tokens(shared_.added, first, four);
#pragma unroll
      for (int token = 0; token < 4; ++token) {
        const Four B = keys_of(0, first, 4 * four + token);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto decay = decay_of(steps[token], i);
          see(4 * four + token, i, decay);
          state[i] = decayed(decay, state[i], added[token] * B[i]);
        }
      }
    }
  }

  SUREKERN_DEVICE void walk_back(const KeptQuad<T>& before) {
    float state[4];
    before.widen(state);
    // Until its turn, the state before a run waits where the thread will put a share.
    const auto kept = [&](int first) -> float4& {
      return key_share(channel_ / 4, first + channel_ % 4, part_);
    };
#pragma unroll 1
    for (int first = 0; first < kChunkTokens - kRun; first += kRun) {
      kept(first) = {state[0], state[1], state[2], state[3]};
      advance(first, state, [](int, int, auto) {});
    }
#pragma unroll 1
    for (int first = kChunkTokens - kRun; first >= 0; first -= kRun) {
      walk_back_run(first, state);
      const float4 earlier = kept(greater(first - kRun, 0));
      state[0] = earlier.x, state[1] = earlier.y, state[2] = earlier.z, state[3] = earlier.w;
    }
  }

  /// Adds the terms of four channels to the sums of one of four tokens. Lane l gets those of token l % 4.
  static SUREKERN_DEVICE void add_channels(float (&sums)[4], const float (&terms)[4], int token) {
    const int column = threadIdx.x % 32 / 4;
    const uint32_t picks[] = {__float_as_uint(column == 2 * token ? 1.0f : 0.0f),
                              __float_as_uint(column == 2 * token + 1 ? 1.0f : 0.0f)};
    const auto add = [&](auto term) {
      const Four left = Four::of([&](int i) { return term(terms[i % 2 * 2 + i / 2]); });
      add_tf32_product<8>(sums, left.words, picks);
    };
    // They read the upper 19 bits.
    if constexpr (kIsExact)
      add([](float term) { return term - __uint_as_float(__float_as_uint(term) & 0xffffe000); });
    add([](float term) { return term; });
  }

  SUREKERN_DEVICE void walk_back_run(int first, float (&state)[4]) {
    float states[kRun + 1][4], decays[kRun][4];
    advance(first, state, [&](int token, int i, [[maybe_unused]] auto decay) {
      states[token][i] = state[i];
      if constexpr (!kIsExact) decays[token][i] = decay;
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) states[kRun][i] = state[i];
#pragma unroll
    for (int four = kRun / 4 - 1; four >= 0; --four) {
      const Four steps = of_tokens(shared_.steps, first, four), added = of_tokens(shared_.added, first, four),
                 dy = of_tokens(shared_.changes, first, four);
      float y[4] = {}, du[4] = {}, through_decays[4] = {}, dB[4] = {}, dC[4] = {};
#pragma unroll
      for (int own = 3; own >= 0; --own) {
        const int token = 4 * four + own;
        const Four B = keys_of(0, first, token), C = keys_of(1, first, token);
        float of_B[4], of_C[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto add = [i](float& sum, float a, float b) { sum = i == 0 ? a * b : fmaf(a, b, sum); };
          const float change = fmaf(dy[own], C[i], change_[i]);
          add(y[own], states[token + 1][i], C[i]);
          add(du[own], change, B[i]);
          of_B[i] = change * added[own];
          of_C[i] = states[token + 1][i] * dy[own];
          if constexpr (kIsExact) {
            change_[i] = decayed(decay_of(steps[own], i), change);
          } else {
            change_[i] = decayed(decays[token][i], change);
          }
          const float term = change_[i] * states[token][i];
          add(through_decays[own], term, rates_[i]);
          rate_sums_[i] = fmaf(term, steps[own], rate_sums_[i]);
        }
        add_channels(dB, of_B, own), add_channels(dC, of_C, own);
      }
      finish_token(first + 4 * four + part_, sum_one_each(y, 4), sum_one_each(du, 4),
                   sum_one_each(through_decays, 4));
      const int token = first + 4 * four + channel_ % 4;
      key_share(channel_ / 4, token, part_) = {dC[0], dC[1], dC[2], dC[3]};
      key_share(channel_ / 4, token, 4 + part_) = {dB[0], dB[1], dB[2], dB[3]};
    }
  }

  SUREKERN_DEVICE void finish_token(int token, float y, float du, float through_decays) {
    const int cell = Panel::place(channel_, token);
    const float x = shared_.x.cells[cell], dy = shared_.changes.cells[cell], step = shared_.steps.cells[cell];
    // Padding has no slope, and with an infinite A an infinite term.
    const float slope = shared_.slopes.cells[cell],
                dt = slope == 0 ? 0 : fmaf(x, du, through_decays * (kIsExact ? 1 : kLn2)) * slope;
    if (problem_.gate) shared_.gate_slopes.cells[cell] *= fmaf(skip_, x, y);
    shared_.x.cells[cell] = fmaf(step, du, skip_ * dy);
    shared_.slopes.cells[cell] = dt;
    skip_sum_ = fmaf(dy, x, skip_sum_);
    step_sum_ += dt;
  }

  /// For a part's transition.
  SUREKERN_DEVICE void pass_change_back() {
#pragma unroll 1
    for (int first = kChunkTokens - kRun; first >= 0; first -= kRun) {
#pragma unroll
      for (int token = kRun - 1; token >= 0; --token) {
        const float step = of_tokens(shared_.steps, first, token / 4)[token % 4],
                    dy = of_tokens(shared_.changes, first, token / 4)[token % 4];
        const Four C = keys_of(1, first, token);
#pragma unroll
        for (int i = 0; i < 4; ++i) change_[i] = decayed(decay_of(step, i), fmaf(dy, C[i], change_[i]));
      }
      step_sum_ += shared_.steps.at(channel_, first + part_) + shared_.steps.at(channel_, first + 4 + part_);
    }
  }

  SUREKERN_DEVICE void store_sums() const {
    const auto of_channel = [](float sum) {
      sum += __shfl_xor_sync(kWholeWarp, sum, 4);
      return sum + __shfl_xor_sync(kWholeWarp, sum, 8);
    };
    const float skips = of_channel(skip_sum_), steps = of_channel(step_sum_);
    if (!has_channel()) return;
    if (piece_.to)
      Quad::store(entries_of(piece_.to, piece_.to.offset(piece_.row_out, head())),
                  {change_[0], change_[1], change_[2], change_[3]});
    const Schedule& schedule = walk_.schedule;
    if (walk_.finds_transitions) {
      if (part() == 0) schedule.step_sums[int64_t{shared_.item} * problem_.heads + head()] = steps;
      return;
    }
    // The order of a list of items varies, so they cannot number the owners. A part is over half of the usual
    // length.
    int64_t owner = schedule.list ? piece_.sequence : shared_.item;
    if (schedule.list && schedule.parts)
      owner += divide(piece_.first, ceil_div<int64_t>(schedule.part_length, 2)).quotient;
    const Shares& shares = params_.shares;
    Quad::store(entries_of(shares.A.shares, shares.A.shares.offset(owner, head())),
                {rate_sums_[0], rate_sums_[1], rate_sums_[2], rate_sums_[3]});
    if (part() > 0) return;
    *shares.D.shares.at<float>(owner, head()) = skips;
    *shares.bias.shares.at<float>(owner, head()) = steps;
  }

  const int channel_ = channel(), part_ = part();
  float rates_[4], skip_, change_[4] = {};
  /// `step_sum_` adds up dt's gradient, or for a transition d.
  float rate_sums_[4] = {}, skip_sum_ = 0, step_sum_ = 0;
};

template <class T>
inline constexpr int kResidentGradientBlocks = std::is_same_v<T, BFloat16> ? 3 : 2;

template <class T, class Step>
__global__ void __launch_bounds__(kNarrowThreads, kResidentGradientBlocks<T>)
    narrow_gradients_kernel(const __grid_constant__ GradientParams params,
                            const __grid_constant__ ScanParams walk) {
  auto& shared = aligned_shared<NarrowGradientShared>();
  const GradientProblem& problem = params.problem;
  const auto find = [&] {
    const int number = walk.finds_transitions ? blockIdx.x : Relay::take_number(params.relay_counts);
    const int blocks = narrow_blocks_a_group(problem), block = number % blocks,
              leg = block % params.relay_blocks;
    shared.group = number / blocks % problem.groups;
    shared.item = number / blocks / problem.groups;
    shared.first_head = shared.group * problem.group_heads + block * kNarrowChannels;
    shared.channels = lesser(problem.group_heads - block * kNarrowChannels, kNarrowChannels);
    shared.relay = {params.relay_counts + 1 + number, leg == 0,
                    leg + 1 == params.relay_blocks || block + 1 == blocks};
    Piece& piece = shared.piece;
    if (!piece.find(walk, shared.item)) return false;
    shared.first_share = params.shares.keys_at(problem, piece.index * problem.length + piece.first,
                                               shared.group, block / params.relay_blocks);
    shared.share_stride = params.shares.keys_at(problem, 1, 0, 0) - params.shares.keys;
    return !piece.is_blank;
  };
  wait_for_earlier_kernels();
  if (__syncthreads_or(threadIdx.x == 0 && find()))
    NarrowGradientBlock<T, Step>({params, walk, shared}).run();
}

/// The multiprocessors that are free first would take more than their share of a last, partial wave. So that
/// is a launch of its own, whose blocks ask for enough shared memory to keep each other apart.
template <class T, class Step>
Status launch_walk_back(const GradientParams& params, const ScanParams& walk, const GpuFacts& gpu,
                        Cuda cuda) {
  constexpr int kBytes = aligned_shared_bytes<NarrowGradientShared>();
  const int resident =
      lesser((gpu.shared_bytes_per_block + 1024) / (kBytes + 1024), kResidentGradientBlocks<T>);
  const int64_t blocks = walk.items() * params.problem.groups * narrow_blocks_a_group(params.problem),
                partial = blocks % (resident * gpu.multiprocessors);
  // Packed sequences end at different times, and transitions take no number from the relay.
  const bool is_apart =
      !walk.schedule.list && !walk.finds_transitions && partial <= (resident - 1) * gpu.multiprocessors;
  for (const int64_t count : {is_apart ? blocks - partial : blocks, is_apart ? partial : 0}) {
    const int crowding_bytes = int(gpu.shared_bytes_per_block /
                                   (ceil_div<int64_t>(greater<int64_t>(count, 1), gpu.multiprocessors) + 1));
    const Grid grid{count, kNarrowThreads, greater(kBytes, crowding_bytes + 1)};
    SUREKERN_TRY(launch<narrow_gradients_kernel<T, Step>>(grid, cuda, params, walk));
  }
  return {};
}

template <class T>
Status launch_narrow_gradients(const GradientParams& params, const GpuFacts& gpu, Cuda cuda) {
  const GradientProblem& problem = params.problem;
  const ScanParams of_states = walk_of_states(params, gpu);
  if (problem.packing) SUREKERN_TRY(list_items(of_states, cuda));
  SUREKERN_TRY(run_schedule<Rule::selective>(
      of_states, cuda, [&](const ScanParams& walk) { return launch_narrow<T, Walk::states>(walk, cuda); }));
  return run_schedule<Rule::selective>(walk_of_changes(params, of_states), cuda, [&](const ScanParams& walk) {
    return dispatch_same_or_float32<T>(problem.step.dtype, [&](auto step) {
      return launch_walk_back<T, typename decltype(step)::type>(params, walk, gpu, cuda);
    });
  });
}

}  // namespace surekern::detail::scan
