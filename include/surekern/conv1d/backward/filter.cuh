// The arithmetic that both kernels for the convolution's gradients share, so that x's have the same bits.
#pragma once

#include "surekern/conv1d/backward/tuning.h"
#include "surekern/conv1d/filter.cuh"

namespace surekern::detail::conv1d {

/// The taps outside the filter are zeros here, because skipping them would take a fifth more instructions. An
/// infinity may therefore spoil the gradients of a few more steps.
template <class T, int kTaps, int kChannels, int kApart = 1>
class GradientFilters : Filters<T, kTaps, kChannels, kApart> {
 public:
  SUREKERN_DEVICE GradientFilters(const Conv1dProblem& problem, int64_t first, bool are_whole)
      : Filters<T, kTaps, kChannels, kApart>(problem, first, are_whole) {
#pragma unroll
    for (int i = 0; i < kChannels * kTaps; ++i) {
      if (i % kTaps < kTaps - problem.width) this->weights_[i / kTaps][i % kTaps] = 0;
    }
  }

  /// `input(tap)` counts from the oldest of `kTaps` inputs.
  template <class Input>
  SUREKERN_DEVICE float dz(int channel, float grad_out, Input input) const {
    float sum = this->biases_[channel];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) sum = fmaf(this->weights_[channel][tap], input(tap), sum);
    const float scaled = __fmul_rn(grad_out, silu_slope(sum));
    return this->problem_.silu ? scaled : grad_out;
  }

  /// An input's, from `dz(steps)`, the dz so many steps later.
  template <class Dz>
  SUREKERN_DEVICE float gradient(int channel, Dz dz) const {
    float sum = 0;
#pragma unroll
    for (int steps = 0; steps < kTaps; ++steps)
      sum = fmaf(this->weights_[channel][kTaps - 1 - steps], dz(steps), sum);
    return sum;
  }
};

/// One channel's share of its filter's gradient. The taps outside the filter are summed too, and dropped.
template <int kTaps>
struct FilterSums {
  float of[kTaps + 1] = {};

  template <class Input>
  SUREKERN_DEVICE void add(float dz, Input input) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) of[tap] = fmaf(dz, input(tap), of[tap]);
    of[kTaps] += dz;
  }

  SUREKERN_DEVICE void store(const PartSums& sums, int64_t part, int64_t channel) const {
#pragma unroll
    for (int tap = 0; tap <= kTaps; ++tap) {
      const int plane = tap - (kTaps + 1 - sums.planes);
      if (plane >= 0) *sums.at(part, plane, channel) = of[tap];
    }
  }
};

}  // namespace surekern::detail::conv1d
