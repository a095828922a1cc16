// The norm kernel for any width, strides and alignment. It reads a row again for each pass, from the caches.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/norm/row.cuh"

namespace surekern::detail {

template <class T, class Total, bool kCentres>
__global__ void __launch_bounds__(kNormMaxThreads)
    norm_general_kernel(const __grid_constant__ NormProblem problem) {
  constexpr int kCount = kChunk<T>;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const auto offsets = problem.rows.locate(row);
  const int64_t width = row < problem.rows.count ? problem.width : 0;
  const auto element = [&](auto type, int array, int64_t column) {
    return problem.row<typename decltype(type)::type>(array, offsets) + problem.arrays[array].offset(column);
  };
  const auto total_at = [&](int64_t column) {
    const float x = to_float(*element(Type<const T>{}, NormProblem::kX, column));
    if (!problem.adds()) return x;
    const float residual = to_float(*element(Type<const Total>{}, NormProblem::kResidual, column));
    return to_float(from_float<Total>(x + residual));
  };
  wait_for_earlier_kernels();

  const RowStatistics<kCentres> statistics(problem, [&](auto visit) {
#pragma unroll 1
    for (int64_t first = threadIdx.x * kCount; first < width; first += blockDim.x * kCount) {
      float totals[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] = total_at(lesser(first + i, width - 1));
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first + i < width) visit(totals[i]);
      }
    }
  });
  __syncthreads();  // in place, the row is overwritten below by other threads than those that summed it

  // Neighbouring threads now take neighbouring columns, which makes the stores whole sectors.
  constexpr int kInFlight = 4;
#pragma unroll 1
  for (int64_t first = threadIdx.x; first < width; first += blockDim.x * kInFlight) {
    float totals[kInFlight], scales[kInFlight], shifts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t column = first + i * blockDim.x;
      if (column >= width) break;
      totals[i] = total_at(column);
      scales[i] = problem.weight ? problem.weight.real(column) : 1.0f;
      shifts[i] = problem.bias ? problem.bias.real(column) : -0.0f;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t column = first + i * blockDim.x;
      if (column >= width) break;
      if (problem.adds())
        *element(Type<Total>{}, NormProblem::kResidualOut, column) = from_float<Total>(totals[i]);
      *element(Type<T>{}, NormProblem::kOut, column) =
          from_float<T>(statistics.apply(totals[i], scales[i] + problem.weight_offset, shifts[i]));
    }
  }
}

}  // namespace surekern::detail
