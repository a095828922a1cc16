// One token of the recurrence, for a lane's part of four channels. Kernels that share it give the same bits.
#pragma once

#include "surekern/cuda/warp.cuh"
#include "surekern/scan/recurrent/state_blocks.cuh"

namespace surekern::detail::scan {

/// Of one channel and token.
struct TokenScalars {
  /// d v and d, or the delta rule's v and beta.
  float weight, step;
  Decay<float> decay;
  /// The selective scan's y is (s . q + skip) * factor.
  float skip, factor;

  /// `inputs` has the problem's numbers, each 0 if its array is absent.
  template <Rule kRule, class Inputs>
  static SUREKERN_DEVICE TokenScalars of(const ScanProblem& problem, const Inputs& inputs, int token) {
    const float value = inputs.values[token], extra = inputs.extras[token];
    if constexpr (kRule == Rule::delta) return {value, extra, Decay<float>::of<GpuMath>(inputs.steps[token])};
    const float step = step_size<GpuMath>(problem, inputs.steps[token] + inputs.bias[0]);
    return {step * value, step, Decay<float>::of<GpuMath>(step * inputs.rate[0]),
            problem.D ? __fmul_rn(inputs.skip[0], value) : 0, problem.gate ? silu(extra) : 1};
  }
};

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

/// A channel's inputs for `count` tokens from `first` on.
template <Rule kRule, int kTokens>
struct ChannelInputs {
  /// `extras` are the gates, or beta.
  Run<kTokens> values, steps, extras;
  Run<1> rate, skip, bias;

  SUREKERN_DEVICE ChannelInputs(const ScanProblem& problem, int64_t index, int64_t first, int count, int head,
                                int column)
      : values(problem.v, column < problem.head_size ? count : 0, index, first, head, column),
        steps(problem.step, count, index, first, head),
        extras(kRule == Rule::delta ? Run<kTokens>(problem.beta, count, index, first, head)
                                    : Run<kTokens>(problem.gate, count, index, first, head, column)),
        rate(problem.A, kRule == Rule::selective, head),
        skip(problem.D, kRule != Rule::delta, head, column),
        bias(problem.dt_bias, kRule != Rule::delta, head) {}
};

struct Four {
  alignas(16) float of[4];
};

template <Rule kRule, int kSize>
struct LaneStates {
  static constexpr int kLanes = recurrent_lanes(kSize), kChannels = recurrent_channels(kSize);
  using Blocks = StateBlocks<kLanes, kSize / kLanes / 4>;
  static constexpr int kEntries = Blocks::kEntries;
  using Entries = float[kEntries];

  /// Neighbouring lanes take what is contiguous in the state: here, channels. That changes no sum's order.
  bool is_across;
  Blocks state, rates;

  SUREKERN_DEVICE int first_entry() const {
    return 4 * (is_across ? fresh_thread_number() % 32 / (32 / kLanes) : fresh_thread_number() % kLanes);
  }
  /// In the block.
  SUREKERN_DEVICE int first_channel() const {
    const unsigned thread = fresh_thread_number();
    return 4 * (is_across ? thread / 32 * (32 / kLanes) + thread % (32 / kLanes) : thread / kLanes);
  }
  /// Of the four, the one whose output the lane finds. Only one lane need write it.
  SUREKERN_DEVICE int own_channel() const { return first_entry() / 4 % 4; }
  SUREKERN_DEVICE bool writes_output() const { return first_entry() < 16; }

  /// From a number for each lane's own channel.
  SUREKERN_DEVICE Four gather(float own) const {
    const int lane = threadIdx.x % 32;
    Four all;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      all.of[i] = __shfl_sync(kWholeWarp, own,
                              is_across ? i * (32 / kLanes) + lane % (32 / kLanes) : lane / 4 * 4 + i);
    return all;
  }

  SUREKERN_DEVICE void advance(const ScanProblem& problem, const Entries& k, const Four& weights,
                               const Four& steps, const Four& wholes, const Four& rests) {
    const float factor = kRule == Rule::delta ? norm_factor(problem, k) : 1;
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
      Entries& own = state.values[channel];
      Decay<float> decay{wholes.of[channel], rests.of[channel]};
      float weight = weights.of[channel];
      if constexpr (kRule == Rule::delta)
        weight = factor * steps.of[channel] * (weight - decay.apply<GpuMath>(factor * dot(own, k), 0));
#pragma unroll
      for (int i = 0; i < kEntries; ++i) {
        if constexpr (kRule == Rule::by_entry)
          decay = Decay<float>::of<GpuMath>(steps.of[channel] * rates.values[channel][i]);
        own[i] = decay.apply<GpuMath>(own[i], weight * k[i]);
      }
    }
  }

  SUREKERN_DEVICE float output(const ScanProblem& problem, const Entries& q, float skip, float factor) const {
    float y = 0;
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
      const float sum = dot(state.values[channel], q);
      if (channel == own_channel()) y = sum;
    }
    return kRule == Rule::delta ? y * (problem.scale * norm_factor(problem, q)) : (y + skip) * factor;
  }

 private:
  SUREKERN_DEVICE float dot(const Entries& first, const Entries& second) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) sum = fmaf(first[i], second[i], sum);
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, is_across ? distance * (32 / kLanes) : distance);
    return sum;
  }

  SUREKERN_DEVICE float norm_factor(const ScanProblem& problem, const Entries& vector) const {
    return problem.l2_norm ? inverse_root(dot(vector, vector) + kNormEpsilon) : 1.0f;
  }
};

}  // namespace surekern::detail::scan
