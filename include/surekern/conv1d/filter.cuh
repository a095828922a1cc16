// A few channels' filters in registers: the arithmetic that every convolution kernel shares.
#pragma once

#include "surekern/conv1d/tuning.h"
#include "surekern/cuda/math.cuh"
#include "surekern/cuda/pack.cuh"

namespace surekern::detail::conv1d {

/// For `kChannels` channels that are `kApart` apart. Any past the last channel repeat it.
template <class T, int kTaps, int kChannels, int kApart = 1>
class Filters {
 public:
  /// Each branch on a type holds all its loads, so that they are in flight together.
  SUREKERN_DEVICE Filters(const Conv1dProblem& problem, int64_t first, bool are_whole) : problem_(problem) {
    const DType type = problem.weight.dtype;
    if (are_whole) {
      type == DType::float32 ? load_whole<float>(first) : load_whole<T>(first);
      return;
    }
    type == DType::float32   ? load_weights<float>(first)
    : type == DType::float16 ? load_weights<Float16>(first)
                             : load_weights<BFloat16>(first);
    const DType bias = problem.bias.dtype;
    bias == DType::float32   ? load_biases<float>(first)
    : bias == DType::float16 ? load_biases<Float16>(first)
                             : load_biases<BFloat16>(first);
  }

  /// `input(tap)` counts from the oldest of `kTaps` inputs. Those outside the filter are skipped, not
  /// multiplied by zero: they may be infinite.
  template <class Input>
  SUREKERN_DEVICE float apply(int channel, Input input) const {
    float sum = biases_[channel];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap >= kTaps - problem_.width) sum = fmaf(weights_[channel][tap], input(tap), sum);
    }
    return problem_.silu ? silu(sum) : sum;
  }

 protected:
  const Conv1dProblem& problem_;
  float weights_[kChannels][kTaps], biases_[kChannels];

 private:
  SUREKERN_DEVICE int64_t channel(int64_t first, int i) const {
    return kApart == 1 ? first + i : lesser(first + i * kApart, problem_.channels - 1);
  }

  template <class Weight>
  SUREKERN_DEVICE void load_whole(int64_t first) {
    const Weight *weights = problem_.weight.at<const Weight>(), *biases = problem_.bias.at<const Weight>();
    if constexpr (kApart == 1) {
      const auto all = Pack<Weight, kChannels * kTaps>::load(weights + first * kTaps);
      Pack<Weight, kChannels> sums = {};
      if (biases) sums = sums.load(biases + first);
#pragma unroll
      for (int i = 0; i < kChannels * kTaps; ++i) weights_[i / kTaps][i % kTaps] = all[i];
#pragma unroll
      for (int i = 0; i < kChannels; ++i) biases_[i] = sums[i];
    } else {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const auto taps = Pack<Weight, kTaps>::load(weights + channel(first, i) * kTaps);
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) weights_[i][tap] = taps[tap];
      }
      load_biases<Weight>(first);
    }
  }

  template <class Weight>
  SUREKERN_DEVICE void load_weights(int64_t first) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const Weight* row = problem_.weight.at<const Weight>(channel(first, i));
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        weights_[i][tap] =
            to_float(row[greater(tap - (kTaps - problem_.width), 0) * problem_.weight.strides[1]]);
      }
    }
  }

  template <class Weight>
  SUREKERN_DEVICE void load_biases(int64_t first) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      biases_[i] = to_float(problem_.bias ? *problem_.bias.at<const Weight>(channel(first, i)) : Weight{});
    }
  }
};

}  // namespace surekern::detail::conv1d
