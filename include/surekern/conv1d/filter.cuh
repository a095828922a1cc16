// One channel's filter in registers: the arithmetic that both convolution kernels share.
#pragma once

#include "surekern/conv1d/tuning.h"
#include "surekern/cuda/math.cuh"

namespace surekern::detail {

template <int kTaps>
struct Filter {
  float weights[kTaps];
  float bias;

  SUREKERN_DEVICE void load(const Conv1dProblem& problem, int64_t channel) {
    // One branch on the type for all taps, so that their loads are in flight together.
    if (problem.weight.dtype == DType::bfloat16) {
      load_weights<BFloat16>(problem, channel);
    } else if (problem.weight.dtype == DType::float16) {
      load_weights<Float16>(problem, channel);
    } else {
      load_weights<float>(problem, channel);
    }
    bias = problem.bias ? problem.bias.real(channel) : 0.0f;
  }

  /// `input(tap)` counts from the oldest of `kTaps` inputs. Those outside the filter are skipped, not
  /// multiplied by zero: they may be infinite.
  template <class Input>
  SUREKERN_DEVICE float apply(const Conv1dProblem& problem, Input input) const {
    float sum = bias;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap >= kTaps - problem.width) sum = fmaf(weights[tap], input(tap), sum);
    }
    return problem.silu ? sum * fast_reciprocal(1.0f + fast_exp2(sum * -kLog2E)) : sum;
  }

 private:
  template <class Weight>
  SUREKERN_DEVICE void load_weights(const Conv1dProblem& problem, int64_t channel) {
    const Weight* row = problem.weight.at<const Weight>(channel);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      weights[tap] = to_float(row[greater(tap - (kTaps - problem.width), 0) * problem.weight.strides[1]]);
    }
  }
};

}  // namespace surekern::detail
