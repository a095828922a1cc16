// The kernels before and after the passes: each row's terms for the tensor cores, and the sinks' gradients.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/backward/tuning.h"

namespace surekern::detail {

inline constexpr int kRowTermsThreads = 256;
/// A lane's. More keep more loads in flight.
inline constexpr int kRowChunks = 4;

/// A few neighbouring lanes share a row. Either width of access adds the same terms in the same order.
template <class T, bool kWide>
__global__ void __launch_bounds__(kRowTermsThreads)
    row_terms_kernel(const __grid_constant__ GradientProblem problem, int* counters, int lane_bits) {
  using Values = Pack<T, kChunk<T>>;
  const int64_t number = (int64_t{blockIdx.x} * kRowTermsThreads + threadIdx.x) >> lane_bits;
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  const Division in_token = divide(number, problem.heads),
                 in_batch = divide(in_token.quotient, problem.q_length);
  const int64_t index = in_batch.quotient, row = in_batch.remainder, head = in_token.remainder;
  const bool has_row = index < problem.batch;
  const auto load = [&](const Strided<4>& array, int chunk) {
    const int column = (chunk * lanes + lane) * kChunk<T>, count = has_row ? problem.value_size - column : 0;
    const T* from = array.at<const T>(index, row, head, column);
    if constexpr (kWide) {
      return count > 0 ? Values::load(from) : Values{};
    } else {
      return Values::of_elements([&](int i) { return i < count ? from[i * array.strides[3]] : T{}; });
    }
  };
  wait_for_earlier_kernels();
  if (blockIdx.x == 0 && threadIdx.x < kWorkspaceUnit / sizeof(int)) counters[threadIdx.x] = 0;

  Values outs[kRowChunks], changes[kRowChunks];
#pragma unroll
  for (int chunk = 0; chunk < kRowChunks; ++chunk) {
    outs[chunk] = load(problem.out, chunk);
    changes[chunk] = load(problem.grad_out, chunk);
  }
  RowTerms terms = has_row ? problem.terms_from_lse(index, head, row) : RowTerms{};
  float product = 0;
#pragma unroll
  for (int i = 0; i < kRowChunks * kChunk<T>; ++i) {
    const float out = outs[i / kChunk<T>][i % kChunk<T>];
    if (out != 0)
      product = fmaf(out, changes[i / kChunk<T>][i % kChunk<T>], product);  // padding's gradient may be NaN
  }
  terms.delta += warp_sum(product, lanes);
  if (has_row && lane == 0) problem.terms_of(index, head, row) = terms;
}

/// Also zeroes the passes' counters, unless there are no queries.
template <class T>
Status find_row_terms(const GradientProblem& problem, int* counters, Cuda cuda) {
  const int lane_bits = bits_for(greater(ceil_div(problem.value_size, kRowChunks * kChunk<T>), 2));
  const Grid grid{ceil_div<int64_t>(problem.term_count(), kRowTermsThreads >> lane_bits), kRowTermsThreads};
  const bool is_wide = has_whole_chunks(problem.out, problem.value_size, 16) &&
                       has_whole_chunks(problem.grad_out, problem.value_size, 16);
  return dispatch_flag(is_wide, [&](auto wide) {
    return launch<row_terms_kernel<T, decltype(wide)::value>>(grid, cuda, problem, counters, lane_bits);
  });
}

/// A block takes a head. A template only so that several units may define it.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    sink_gradients_kernel(const __grid_constant__ GradientProblem problem) {
  __shared__ double of_warps[kThreads / 32];
  wait_for_earlier_kernels();
  double sum = 0;
  for (int64_t number = threadIdx.x; number < problem.batch * problem.q_length; number += kThreads)
    sum += problem.sink_term(blockIdx.x, number);
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();  // every warp's sum is written
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kThreads / 32; ++warp) sum += of_warps[warp];
  problem.grad_sinks.set_real(float(sum), blockIdx.x);
}

template <int kThreads = 512>
Status find_sink_gradients(const GradientProblem& problem, Cuda cuda) {
  return launch<sink_gradients_kernel<kThreads>>({problem.grad_sinks ? problem.heads : 0, kThreads}, cuda,
                                                 problem);
}

}  // namespace surekern::detail
