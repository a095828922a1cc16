// The sinks' gradients on the GPU.
#pragma once

#include "surekern/fmha/backward/general.cuh"
#include "surekern/fmha/backward/sink_sums.h"

namespace surekern::detail::fmha {

/// The products of a band's queries `row..row + 3` with the keys `lane, lane + 16, ...` of a tile.
SUREKERN_DEVICE void multiply_in_doubles(double (&products)[4][4], const GradientProblem& problem,
                                         const Band<int64_t>& band, int member, int64_t first_key, int row,
                                         int lane) {
  alignas(16) __shared__ GeneralTile queries, keys;
  for (int first = 0; first < problem.size(member); first += kGeneralTile) {
    const int columns = lesser(kGeneralTile, problem.size(member) - first);
    __syncthreads();  // the product before has read both tiles
    load_tile(queries, DenseRows<float>(problem.pair(false, member), band.index, band.head), band.first_row,
              band.live.shifted(band.first_row), first, columns);
    load_tile(keys, DenseRows<float>(problem.pair(true, member), band.index, band.kv_head), first_key,
              band.met, first, columns);
    __syncthreads();  // both are whole
#pragma unroll 1
    for (int column = 0; column < columns; column += 4)
      add_four_columns(products, queries, keys, row, lane, column);
  }
}

/// With the threads and bands of the general kernel's first pass. The kernels here are templates only so that
/// several units may define them.
template <int kThreads>
__global__ void __launch_bounds__(kThreads, 1)
    sink_terms_kernel(const __grid_constant__ GradientProblem problem,
                      const __grid_constant__ GeneralPass pass) {
  __shared__ Band<int64_t> band;
  const int row = threadIdx.x / 16 * 4, lane = threadIdx.x % 16;
  wait_for_earlier_kernels();
  for (int64_t item = blockIdx.x; item < pass.items; item += gridDim.x) {
    __syncthreads();  // the band before is no longer needed
    if (threadIdx.x == 0) band = pass.band(problem, item);
    __syncthreads();  // and this one is known
    if (!SinkSums::serve(problem, band)) continue;
    SinkSums sums[4];
    for (int64_t first = band.met.begin; first < band.met.end; first += kGeneralTile) {
      double products[4][4] = {}, dp[4][4] = {};
      multiply_in_doubles(products, problem, band, 0, first, row, lane);
      multiply_in_doubles(dp, problem, band, 1, first, row, lane);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Interval<int> visible =
            in_tile(band.visible(row + i), first, band.live.holds(row + i) ? kGeneralTile : 0);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int key = lane + 16 * j;
          if (visible.holds(key))
            sums[i].add_key(problem, band, row + i, first + key, products[i][j], dp[i][j]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const SinkSums whole{warp_sum(sums[i].weights, 16), warp_sum(sums[i].products, 16)};
      if (lane == 0 && band.live.holds(row + i)) whole.replace_terms(problem, band, row + i);
    }
  }
}

/// Only the first thread gets it.
template <int kThreads>
SUREKERN_DEVICE double block_sum(double sum) {
  __shared__ double of_warps[kThreads / 32];
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();  // every warp's sum is written
  for (int warp = 1; threadIdx.x == 0 && warp < kThreads / 32; ++warp) sum += of_warps[warp];
  return sum;
}

/// A block takes a head.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    sink_gradients_kernel(const __grid_constant__ GradientProblem problem) {
  wait_for_earlier_kernels();
  double sum = 0;
  for (int64_t number = threadIdx.x; number < problem.batch * problem.q_length; number += kThreads)
    sum += problem.sink_term(blockIdx.x, number);
  sum = block_sum<kThreads>(sum);
  if (threadIdx.x == 0) problem.grad_sinks.set_real(float(sum), blockIdx.x);
}

template <int kThreads = 512>
Status find_sink_gradients(const GradientProblem& problem, Cuda cuda) {
  if (SinkSums::serve(problem)) {
    const GeneralPass pass(problem, Pass::terms);
    SUREKERN_TRY(launch<sink_terms_kernel<kGeneralThreads>>(pass.grid(), cuda, problem, pass));
  }
  return launch<sink_gradients_kernel<kThreads>>({problem.grad_sinks ? problem.heads : 0, kThreads}, cuda,
                                                 problem);
}

}  // namespace surekern::detail::fmha
