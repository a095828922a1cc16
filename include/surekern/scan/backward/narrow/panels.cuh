// A chunk of Mamba-1's inputs on its way into shared memory, and its gradients on their way out.
#pragma once

#include "surekern/scan/backward/narrow/relay.cuh"
#include "surekern/scan/backward/tuning.h"
#include "surekern/scan/piece.cuh"
#include "surekern/scan/selective/kept_state.cuh"
#include "surekern/scan/selective/panel.cuh"

namespace surekern::detail::scan {

struct NarrowGradientShared {
  /// A line for each channel. The first three are replaced by the gradients of x, dt and the gate.
  Panel x, slopes, gate_slopes, steps;
  /// The output's gradient and silu(gate), and then u and dy.
  Panel added, changes;
  /// B and C, with a line for each token.
  Panel keys[2];
  /// (four channels, token, quad of dC and then dB), with the quads permuted against bank conflicts.
  float4 key_shares[kNarrowChannels / 4][kChunkTokens][8];
  float biases[kNarrowChannels];
  Piece piece;
  int item, group, first_head, channels;
  /// Of dC and dB, at the piece's first token.
  float* first_share;
  int64_t share_stride;
  Relay relay;
};

/// What a thread of the block works on. `walk` has the reversed problem.
class NarrowLane {
 public:
  SUREKERN_DEVICE NarrowLane(const GradientParams& params, const ScanParams& walk,
                             NarrowGradientShared& shared)
      : params_(params), problem_(params.problem), walk_(walk), shared_(shared), piece_(shared.piece) {}

 protected:
  using Four = Pack<float, 4>;

  /// A product on the tensor cores sums over four neighbouring lanes, so those have four channels.
  static SUREKERN_DEVICE int part() { return fresh_thread_number() / 4 % 4; }
  static SUREKERN_DEVICE int channel() {
    const unsigned thread = fresh_thread_number();
    return thread / 16 * 4 + thread % 4;
  }
  SUREKERN_DEVICE bool has_channel() const { return channel() < shared_.channels; }
  SUREKERN_DEVICE int head() const { return shared_.first_head + lesser(channel(), shared_.channels - 1); }

  template <int kRank>
  SUREKERN_DEVICE QuadPlace entries_of(const Strided<kRank>& array, int64_t offset) const {
    return quad_of_entries(array, offset, part(), has_channel() ? problem_.state_size : 0);
  }

  SUREKERN_DEVICE float4& key_share(int four, int token, int quad) const {
    return shared_.key_shares[four][token][quad ^ (token & 3) * 2];
  }

  const GradientParams& params_;
  const GradientProblem& problem_;
  const ScanParams& walk_;
  NarrowGradientShared& shared_;
  const Piece& piece_;
};

template <class T, class Step>
class NarrowPanels : NarrowLane {
 public:
  SUREKERN_DEVICE explicit NarrowPanels(const NarrowLane& lane) : NarrowLane(lane) {}

  struct Inputs {
    Pack<T, 8> x, gates, changes, keys;
    Pack<Step, 8> steps;
    /// Before the chunk.
    KeptQuad<T> state;
  };

  SUREKERN_DEVICE void start_octets(int64_t token) {
    token += piece_.first;
    const auto start = [&](auto& octet, const auto& array, auto element) {
      return octet.start(array.template at<decltype(element)>(piece_.index, token, shared_.first_head),
                         by_channel(array), shared_.channels) ||
             !array;
    };
    T* const keys =
        (threadIdx.x < 64 ? problem_.k : problem_.q).template at<T>(piece_.index, token, shared_.group);
    reads_wide_ = start(x_, problem_.v, T{}) & start(steps_, problem_.step, Step{}) &
                  start(gates_, problem_.gate, T{}) & start(changes_, problem_.grad_out, T{}) &
                  keys_.start(keys, key_strides(problem_), problem_.state_size);
  }

  SUREKERN_DEVICE int tokens_from(int64_t first) const {
    return int(lesser<int64_t>(piece_.length - first, kChunkTokens));
  }

  SUREKERN_DEVICE KeptQuad<T> load_state(int64_t token) const {
    if (walk_.finds_transitions || !has_channel()) return {};
    if (token > 0 || !piece_.is_last) {
      const char* const kept = params_.states.inside(piece_.index, piece_.first + token, head());
      if (token > kChunkTokens) prefetch_to_l2(kept - params_.states.heads * params_.states.head_bytes);
      return KeptQuad<T>::load(kept, part());
    }
    float state[4] = {};
    if (problem_.state && problem_.slots.continues(piece_.sequence)) {
      load_quad(
          entries_of(problem_.state, problem_.state.offset(problem_.slots.of(piece_.sequence).row, head())),
          state);
    }
    return KeptQuad<T>::of(state);
  }

  /// There are no registers to hold the next chunk's, so they are only brought into L2.
  SUREKERN_DEVICE Inputs load_inputs(int64_t first) {
    const PanelStrides x = by_channel(problem_.v), gates = by_channel(problem_.gate),
                       steps = by_channel(problem_.step), changes = by_channel(problem_.grad_out),
                       keys = key_strides(problem_);
    const int tokens = tokens_from(first), channels = shared_.channels;
    Inputs inputs{};
    if (reads_wide_ && tokens == kChunkTokens) {
      if (problem_.gate) inputs.gates = gates_.load();
      inputs = {x_.load(), inputs.gates, changes_.load(), keys_.load(), steps_.load()};
    } else {
      inputs = {x_.gather(x, tokens, channels), gates_.gather(gates, problem_.gate ? tokens : 0, channels),
                changes_.gather(changes, tokens, channels), keys_.gather(keys, tokens, problem_.state_size),
                steps_.gather(steps, tokens, channels)};
    }
    inputs.state = load_state(first);
    x_.retreat(x), gates_.retreat(gates), steps_.retreat(steps), changes_.retreat(changes),
        keys_.retreat(keys);
    if (first > 0 && reads_wide_) {
      x_.prefetch(), steps_.prefetch(), changes_.prefetch(), keys_.prefetch();
      if (problem_.gate) gates_.prefetch();
    }
    return inputs;
  }

  SUREKERN_DEVICE void fill(const Inputs& inputs, int tokens) const {
    const PanelStrides of_gates = by_channel(problem_.gate), of_steps = by_channel(problem_.step);
    const auto& gates = inputs.gates;
    x_.fill(shared_.x, by_channel(problem_.v), [&](int i) { return inputs.x[i]; });
    changes_.fill(shared_.added, by_channel(problem_.grad_out), [&](int i) { return inputs.changes[i]; });
    keys_.fill(shared_.keys[threadIdx.x / 64], key_strides(problem_), [&](int i) { return inputs.keys[i]; });
    if (problem_.gate) {
      const auto shares = Pack<float, 8>::of([&](int i) { return sigmoid(gates[i]); });
      gates_.fill(shared_.changes, of_gates, [&](int i) { return gates[i] * shares[i]; });
      gates_.fill(shared_.gate_slopes, of_gates,
                  [&](int i) { return fmaf(gates[i] * shares[i], 1 - shares[i], shares[i]); });
    }
    float steps[8], slopes[8];
    const float* const biases = shared_.biases + steps_.place(of_steps).column;
#pragma unroll
    for (int i = 0; i < 8; ++i) steps[i] = inputs.steps[i] + biases[of_steps.runs_along_tokens() ? 0 : i];
    step_sizes<GpuMath>(problem_, steps, slopes);
    if (tokens < kChunkTokens) {
      const int count = steps_.count(of_steps, tokens, shared_.channels);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i >= count) steps[i] = slopes[i] = 0;
      }
    }
    steps_.fill(shared_.steps, of_steps, [&](int i) { return steps[i]; });
    steps_.fill(shared_.slopes, of_steps, [&](int i) { return slopes[i]; });
  }

  /// Each warp for its own channels. Their arrays may have come in different orders.
  SUREKERN_DEVICE void multiply() {
    const int thread = fresh_thread_number();
#pragma unroll
    for (int four = 0; four < 2; ++four) {
      const int cell = Panel::place(thread / 32 * 8 + thread % 8, thread / 8 % 4 * 8 + 4 * four);
      const auto load = [&](const Panel& panel) { return Four::load(panel.cells + cell); };
      const auto store = [&](Panel& panel, Four first, Four second) {
        Four::of([&](int i) { return first[i] * second[i]; }).store_shared(panel.cells + cell);
      };
      const Four x = load(shared_.x), steps = load(shared_.steps), changes = load(shared_.added);
      if (problem_.gate) {
        const Four gates = load(shared_.changes), slopes = load(shared_.gate_slopes);
        store(shared_.changes, changes, gates), store(shared_.gate_slopes, changes, slopes);
      } else {
        changes.store_shared(shared_.changes.cells + cell);
      }
      store(shared_.added, x, steps);
    }
  }

  SUREKERN_DEVICE void store_gradients(int64_t first) {
    constexpr int kTokensAtOnce = kNarrowThreads / 8, kRounds = kChunkTokens / kTokensAtOnce;
    const int tokens = tokens_from(first);
    float4 sums[kRounds] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int token = round * kTokensAtOnce + fresh_thread_number() / 8;
      if (!shared_.relay.is_first && token < tokens) sums[round] = __ldcg(share_of(first + token));
    }
    const auto store = [&](auto element, const Panel& panel, const auto& array) {
      const PanelStrides strides = by_channel(array);
      Octet<decltype(element), kNarrowChannels, false> octet;
      const bool is_wide = octet.start(
          array.template at<decltype(element)>(piece_.index, piece_.first + first, shared_.first_head),
          strides, shared_.channels);
      const auto values = octet.read(panel, strides);
      is_wide&& tokens == kChunkTokens ? octet.store(values)
                                       : octet.scatter(values, strides, tokens, shared_.channels);
    };
    store(T{}, shared_.x, problem_.out);
    store(Step{}, shared_.slopes, problem_.grad_step);
    if (problem_.grad_gate) store(T{}, shared_.gate_slopes, problem_.grad_gate);
    const unsigned thread = fresh_thread_number(), quad = thread % 8;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int token = round * kTokensAtOnce + thread / 8;
      float4 sum = key_share(0, token, quad);
#pragma unroll
      for (int four = 1; four < kNarrowChannels / 4; ++four) {
        const float4 more = key_share(four, token, quad);
        sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
      }
      const float4 earlier = sums[round];
      if (token < tokens)
        *share_of(first + token) = {earlier.x + sum.x, earlier.y + sum.y, earlier.z + sum.z,
                                    earlier.w + sum.w};
    }
  }

 private:
  /// This thread's quad of dC and dB.
  SUREKERN_DEVICE float4* share_of(int64_t token) const {
    return reinterpret_cast<float4*>(shared_.first_share + token * shared_.share_stride) +
           fresh_thread_number() % 8;
  }

  Octet<T, kNarrowChannels, false> x_, gates_, changes_;
  Octet<Step, kNarrowChannels, false> steps_;
  Octet<T, kNarrowEntries, true> keys_;
  /// In whole panels.
  bool reads_wide_;
};

}  // namespace surekern::detail::scan
