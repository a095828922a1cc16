// Part sums on a GPU. A block adds 32 columns of one plane, and its warps share the parts.
#pragma once

#include "surekern/core/part_sums.h"
#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/math.cuh"
#include "surekern/cuda/pack.cuh"

namespace surekern::detail {

inline constexpr int kPartsInFlight = 16;

/// A template only so that several units may define it.
template <int kMostWarps>
__global__ void __launch_bounds__(32 * kMostWarps) add_parts_kernel(const __grid_constant__ PartSums sums) {
  __shared__ float of_warps[kMostWarps][32];
  const int plane = blockIdx.x % sums.planes;
  const int64_t column = int64_t{blockIdx.x / sums.planes} * 32 + threadIdx.x;
  const bool is_wanted = column < sums.columns && sums.totals[plane];
  wait_for_earlier_kernels();
  float sum = 0;
  const float* from = sums.at(threadIdx.y, plane, column);
  const int64_t step = blockDim.y * sums.planes * sums.columns;
#pragma unroll 1
  for (int64_t left = is_wanted ? sums.parts - threadIdx.y : 0; left > 0;
       left -= kPartsInFlight * blockDim.y) {
    const int reach = int(lesser<int64_t>(left, kPartsInFlight * blockDim.y));
    float terms[kPartsInFlight];
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i, from = computed_here(from + step))
      terms[i] = i * int(blockDim.y) < reach ? *from : 0.0f;
    sum += sum_in_pairs<kPartsInFlight>([&](int i) { return terms[i]; });
  }
  of_warps[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();  // every warp's sums are written
  if (threadIdx.y > 0 || !is_wanted) return;
  const auto of_warp = [&](int warp) { return warp < blockDim.y ? of_warps[warp][threadIdx.x] : 0.0f; };
  sums.store_total(plane, column, sum_in_pairs<kMostWarps>(of_warp));
}

template <int kMostWarps = 32>
Status add_parts(const PartSums& sums, Cuda cuda) {
  if (!sums.is_wanted()) return {};
  const auto warps = unsigned(
      greater<int64_t>(lesser<int64_t>(ceil_div<int64_t>(sums.parts, kPartsInFlight), kMostWarps), 1));
  return launch<add_parts_kernel<kMostWarps>>(
      {ceil_div<int64_t>(sums.columns, 32) * sums.planes, dim3(32, warps)}, cuda, sums);
}

}  // namespace surekern::detail
