// The arithmetic that both norm kernels share, so that they give the same bits.
//
// A block is blockDim.y rows of blockDim.x threads. A row is cut into chunks of 16 bytes of x; thread t sums
// chunks t, t + blockDim.x, ... in that order, wherever they lie in memory.
#pragma once

#include "surekern/cuda/math.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/norm/tuning.h"

namespace surekern::detail {

/// Sums each of `values` over the threads of a row. The whole block calls it. Each `kCount` has partial sums
/// of its own and is used once in a kernel, so none is overwritten while another warp may still read it.
template <int kCount>
SUREKERN_DEVICE void sum_over_threads(float (&values)[kCount]) {
  __shared__ float partials[kCount][kNormMaxThreads / 32];
  if (blockDim.x <= 32) {
#pragma unroll
    for (float& value : values) value = warp_sum(value, blockDim.x);
    return;
  }

  const unsigned warps = blockDim.x / 32, first_warp = threadIdx.y * warps, lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float of_warp = warp_sum(values[i]);
    if (lane == 0) partials[i][first_warp + threadIdx.x / 32] = of_warp;
  }
  __syncthreads();  // every warp's partial sums are written
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = warp_sum(lane < warps ? partials[i][first_warp + lane] : 0.0f);
}

template <bool kCentres>
class RowStatistics {
 public:
  /// `for_each_value(visit)` passes this thread's values to `visit`, in order.
  template <class ForEachValue>
  SUREKERN_DEVICE RowStatistics(const NormProblem& problem, ForEachValue for_each_value) {
    const float per_column = fast_reciprocal(float(problem.width));
    float first[1] = {0};
    for_each_value(
        [&](float value) { first[0] = kCentres ? first[0] + value : fmaf(value, value, first[0]); });
    sum_over_threads(first);
    float variance = mean_ = __fmul_rn(first[0], per_column);
    if constexpr (kCentres) {
      float second[2] = {0, 0};
      for_each_value([&](float value) {
        const float centred = value - mean_;
        second[0] += centred;
        second[1] = fmaf(centred, centred, second[1]);
      });
      sum_over_threads(second);
      correction_ = __fdiv_rn(second[0], float(problem.width));
      variance = fmaf(-correction_, correction_, __fmul_rn(second[1], per_column));
      if (variance < 0) variance = 0;
    }
    inverse_deviation_ = rsqrtf(__fadd_rn(variance, problem.eps));
  }

  SUREKERN_DEVICE float apply(float value, float scale, float shift) const {
    return fmaf(__fmul_rn(kCentres ? value - mean_ - correction_ : value, inverse_deviation_), scale, shift);
  }

 private:
  float mean_;
  float correction_ = 0;  // what rounding took from the mean
  float inverse_deviation_;
};

}  // namespace surekern::detail
