// The selective scan of Mamba-1, whose heads are single channels with up to 16 entries.
//
// A block takes 32 channels through the tokens, 32 at a time. Four lanes share a channel. The exponentials
// and the reads of B and C from shared memory set the pace.
#pragma once

#include "surekern/cuda/quad.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/scan/piece.cuh"
#include "surekern/scan/selective/kept_state.cuh"
#include "surekern/scan/selective/panel.cuh"

namespace surekern::detail::scan {

struct NarrowShared {
  /// A line for each channel, and then for each token.
  Panel x, steps, gates, y, keys[2];
  /// For each thread's eight steps.
  float4 biases[2][kNarrowThreads];
  float step_sums[kNarrowChannels];
  Piece piece;
  int item;
};

/// `Step` is the type of dt.
template <class T, class Step, Walk kWalk>
class NarrowBlock {
 public:
  SUREKERN_DEVICE NarrowBlock(const ScanParams& params, NarrowShared& shared, int group, int first_head,
                              int channels)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        piece_(shared.piece),
        channels_(channels),
        first_head_(first_head) {
    const auto start = [&](auto& octet, const auto& array, auto element) {
      return octet.start(array.template at<decltype(element)>(piece_.index, piece_.first, first_head),
                         by_channel(array), channels) ||
             !array;
    };
    T* const keys = threadIdx.x < 64 ? problem_.k.at<T>(piece_.index, piece_.first, group)
                                     : problem_.q.at<T>(piece_.index, piece_.first, group);
    reads_wide_ = start(x_, problem_.v, T{}) & start(steps_, problem_.step, Step{}) &
                  start(gates_, problem_.gate, T{}) &
                  keys_.start(keys, key_strides(problem_), problem_.state_size);
    writes_wide_ = start(out_, problem_.out, T{});
    const PanelStrides strides = by_channel(problem_.step);
    const int column = steps_.place(strides).column;
    const auto bias = [&](int i) {
      const int own = lesser(column + (strides.runs_along_tokens() ? 0 : i), channels - 1);
      return problem_.dt_bias ? problem_.dt_bias.real(first_head + own) : 0;
    };
#pragma unroll 1
    for (int i = 0; i < 8; ++i) reinterpret_cast<float*>(&shared.biases[i / 4][threadIdx.x])[i % 4] = bias(i);
    if (kHasOutputs && !problem_.gate)
      gates_.fill(shared.gates, by_channel(problem_.gate), [](int) { return 1.0f; });
  }

  SUREKERN_DEVICE void run() {
    load_channel();
    Inputs inputs = load_next(piece_.length);
    if (part() == 0) shared_.step_sums[channel()] = 0;
#pragma unroll 1
    for (int64_t left = piece_.length; left > 0; left -= kChunkTokens) {
      const int tokens = tokens_of(left);
      if constexpr (!kHasOutputs) keep_state(piece_.length - left);
      fill_panels(inputs, tokens);
      __syncthreads();
      inputs = load_next(left - kChunkTokens);
      scan_panels(tokens);
      if (params_.finds_transitions) add_up_steps();
      __syncthreads();
      if (kHasOutputs && !params_.finds_transitions) store_next(tokens);
    }
    if (channel() >= channels_) return;
    if (piece_.to)
      Quad::store(entries_of(piece_.to, piece_.to.offset(piece_.row_out, head())),
                  {state_[0], state_[1], state_[2], state_[3]});
    if (params_.finds_transitions && part() == 0)
      params_.schedule.step_sums[int64_t{shared_.item} * problem_.heads + head()] =
          shared_.step_sums[channel()];
  }

 private:
  /// For bfloat16, a decay may be one approximate float.
  static constexpr bool kIsExact = !std::is_same_v<T, BFloat16>;

  static constexpr bool kHasOutputs = kWalk == Walk::scan;

  struct Inputs {
    Pack<T, 8> x, gates, keys;
    Pack<Step, 8> steps;
  };

  /// Lanes 1 apart read the same B and C, and lanes 2 apart the same x. Either halves the cost of a wide
  /// read.
  static SUREKERN_DEVICE int part() { return fresh_thread_number() / 2 % 4; }
  static SUREKERN_DEVICE int channel() {
    const unsigned thread = fresh_thread_number();
    return thread / 8 * 2 + thread % 2;
  }
  SUREKERN_DEVICE int head() const { return first_head_ + lesser(channel(), channels_ - 1); }
  static SUREKERN_DEVICE int tokens_of(int64_t left) { return int(lesser<int64_t>(left, kChunkTokens)); }

  template <int kRank>
  SUREKERN_DEVICE QuadPlace entries_of(const Strided<kRank>& array, int64_t offset) const {
    return quad_of_entries(array, offset, part(), problem_.state_size);
  }

  SUREKERN_DEVICE void load_channel() {
    load_quad(entries_of(problem_.A, problem_.A.offset(head())), rates_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rates_[i] = finite_rate(rates_[i] * (kIsExact ? 1 : kLog2E));
      state_[i] = 0;
    }
    if (piece_.from) load_quad(entries_of(piece_.from, piece_.from.offset(piece_.row, head())), state_);
    skip_ = problem_.D ? problem_.D.real(head()) : 0;
  }

  SUREKERN_DEVICE Inputs load_next(int64_t left) {
    const int tokens = tokens_of(left);
    const PanelStrides x = by_channel(problem_.v), gates = by_channel(problem_.gate),
                       steps = by_channel(problem_.step), keys = key_strides(problem_);
    Inputs inputs{};
    if (reads_wide_ && tokens == kChunkTokens) {
      if (kHasOutputs && problem_.gate) inputs.gates = gates_.load();
      inputs = {x_.load(), inputs.gates, keys_.load(), steps_.load()};
    } else {
      inputs = {x_.gather(x, tokens, channels_), gates_.gather(gates, problem_.gate ? tokens : 0, channels_),
                keys_.gather(keys, tokens, problem_.state_size), steps_.gather(steps, tokens, channels_)};
    }
    x_.advance(x), gates_.advance(gates), keys_.advance(keys), steps_.advance(steps);
    return inputs;
  }

  SUREKERN_DEVICE void keep_state(int64_t token) const {
    if (params_.finds_transitions || channel() >= channels_ || (token == 0 && piece_.is_first)) return;
    KeptQuad<T>::of(state_).store(params_.trail.states.inside(piece_.index, piece_.first + token, head()),
                                  part());
  }

  SUREKERN_DEVICE void store_next(int tokens) {
    const PanelStrides strides = by_channel(problem_.out);
    const auto y = out_.read(shared_.y, strides);
    writes_wide_&& tokens == kChunkTokens ? out_.store(y) : out_.scatter(y, strides, tokens, channels_);
    out_.advance(strides);
  }

  SUREKERN_DEVICE void fill_panels(const Inputs& inputs, int tokens) const {
    x_.fill(shared_.x, by_channel(problem_.v), [&](int i) { return inputs.x[i]; });
    keys_.fill(shared_.keys[threadIdx.x / 64], key_strides(problem_), [&](int i) { return inputs.keys[i]; });
    if (kHasOutputs && problem_.gate)
      gates_.fill(shared_.gates, by_channel(problem_.gate), [&](int i) { return silu(inputs.gates[i]); });
    float steps[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      steps[i] = inputs.steps[i] + bit_cast<Pack<float, 4>>(shared_.biases[i / 4][threadIdx.x])[i % 4];
    step_sizes<GpuMath>(problem_, steps);
    if (tokens < kChunkTokens) {
      const int count = steps_.count(by_channel(problem_.step), tokens, channels_);
#pragma unroll
      for (int i = 0; i < 8; ++i) steps[i] = i < count ? steps[i] : 0;
    }
    steps_.fill(shared_.steps, by_channel(problem_.step), [&](int i) { return steps[i]; });
  }

  /// Returns this lane's part of s . C.
  SUREKERN_DEVICE float advance(float step, float x, int cell) {
    const auto B = Pack<float, 4>::load(shared_.keys[0].cells + cell),
               C = Pack<float, 4>::load(shared_.keys[1].cells + cell);
    const float weight = step * x;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float exponent = step * rates_[i], added = weight * B[i];
      state_[i] = kIsExact ? Decay<float>::of<GpuMath>(exponent).apply<GpuMath>(state_[i], added)
                           : fmaf(fast_exp2(exponent), state_[i], added);
      sum = i == 0 ? state_[i] * C[i] : fmaf(state_[i], C[i], sum);
    }
    return sum;
  }

  SUREKERN_DEVICE void scan_panels(int tokens) {
    constexpr int kRun = 8;
    const int channel = this->channel(), part = this->part();
#pragma unroll 1
    for (int first = 0; first < tokens; first += kRun) {
      float y[kRun / 4];
#pragma unroll
      for (int four = 0; four < kRun / 4; ++four) {
        const int token = first + 4 * four, cell = Panel::place(first, 4 * part) + Panel::place(4 * four, 0);
        const float4 steps = shared_.steps.quad_at(channel, token), x = shared_.x.quad_at(channel, token);
        const float sums[] = {advance(steps.x, x.x, cell), advance(steps.y, x.y, cell + Panel::kPitch),
                              advance(steps.z, x.z, cell + 2 * Panel::kPitch),
                              advance(steps.w, x.w, cell + 3 * Panel::kPitch)};
        const float sum = kHasOutputs ? sum_one_each(sums, 2) : 0;
        y[four] =
            fmaf(skip_, shared_.x.at(channel, token + part), sum) * shared_.gates.at(channel, token + part);
      }
      // Only now, because no read can be moved before a write.
#pragma unroll
      for (int i = 0; kHasOutputs && i < kRun / 4; ++i) shared_.y.at(channel, first + 4 * i + part) = y[i];
    }
  }

  SUREKERN_DEVICE void add_up_steps() const {
    float sum = 0;
#pragma unroll
    for (int token = 0; token < kChunkTokens; token += 4) sum += shared_.steps.at(channel(), token + part());
    sum += __shfl_xor_sync(kWholeWarp, sum, 2);
    sum += __shfl_xor_sync(kWholeWarp, sum, 4);
    if (part() == 0) shared_.step_sums[channel()] += sum;
  }

  const ScanParams& params_;
  const ScanProblem& problem_;
  NarrowShared& shared_;
  const Piece& piece_;
  int channels_, first_head_;
  Octet<T, kNarrowChannels, false> x_, gates_, out_;
  Octet<Step, kNarrowChannels, false> steps_;
  /// B for half of the threads, and C for the others.
  Octet<T, kNarrowEntries, true> keys_;
  /// In whole panels.
  bool reads_wide_, writes_wide_;
  float state_[4], rates_[4], skip_;
};

template <class T, class Step, Walk kWalk>
__global__ void __launch_bounds__(kNarrowThreads, std::is_same_v<T, BFloat16> ? 5 : 3)
    narrow_scan_kernel(const __grid_constant__ ScanParams params, int blocks_a_group) {
  __shared__ NarrowShared shared;
  const ScanProblem& problem = params.problem;
  const int first = blockIdx.x % blocks_a_group * kNarrowChannels,
            group = blockIdx.x / blocks_a_group % problem.groups;
  const int item = blockIdx.x / blocks_a_group / problem.groups;
  const int first_head = group * problem.group_heads + first,
            channels = lesser(problem.group_heads - first, kNarrowChannels);
  if (threadIdx.x == 0) shared.item = item;
  wait_for_earlier_kernels();
  if (!__syncthreads_or(threadIdx.x == 0 && shared.piece.find(params, item))) return;
  if (!shared.piece.is_blank)
    return NarrowBlock<T, Step, kWalk>(params, shared, group, first_head, channels).run();
  if (kWalk == Walk::scan) shared.piece.fill_outputs(problem, first_head, channels, kNarrowThreads);
}

template <class T, Walk kWalk = Walk::scan>
Status launch_narrow(const ScanParams& params, Cuda cuda) {
  const int blocks_a_group = ceil_div(params.problem.group_heads, kNarrowChannels);
  return dispatch_same_or_float32<T>(params.problem.step.dtype, [&](auto step) {
    return launch<narrow_scan_kernel<T, typename decltype(step)::type, kWalk>>(
        {params.items() * params.problem.groups * blocks_a_group, kNarrowThreads}, cuda, params,
        blocks_a_group);
  });
}

}  // namespace surekern::detail::scan
