// The fast norm kernel: each thread reads its chunks of a row once and keeps them in registers.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/norm/row.cuh"

namespace surekern::detail {

template <class T, class Total, class Weight, bool kCentres>
__global__ void __launch_bounds__(sizeof(Total) > sizeof(T) ? kNormMaxThreads / 2 : kNormMaxThreads, 1)
    norm_resident_kernel(const __grid_constant__ NormProblem problem) {
  constexpr int kCount = kChunk<T>;
  using Totals = Pack<Total, kCount>;
  using Weights = Pack<Weight, kCount>;

  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const auto offsets = problem.rows.locate(row);
  // Threads past the last row hold nothing, and still take part in the sums.
  const int width = row < problem.rows.count ? int(problem.width) : 0;
  const auto for_each_chunk = [width](auto visit) {
#pragma unroll
    for (int chunk = 0; chunk < kNormChunks; ++chunk) {
      const int column = (chunk * blockDim.x + threadIdx.x) * kCount;
      if (column < width) visit(chunk, column);
    }
  };
  const T* x = problem.row<const T>(NormProblem::kX, offsets);
  wait_for_earlier_kernels();

  Totals totals[kNormChunks];
  if (problem.adds()) {
    const Total* residual = problem.row<const Total>(NormProblem::kResidual, offsets);
    Total* residual_out = problem.row<Total>(NormProblem::kResidualOut, offsets);
    Pack<T, kCount> inputs[kNormChunks];
    for_each_chunk([&](int chunk, int column) {
      inputs[chunk] = Pack<T, kCount>::load(x + column);
      totals[chunk] = Totals::load(residual + column);
    });
    for_each_chunk([&](int chunk, int column) {
      totals[chunk] = Totals::of([&](int i) { return inputs[chunk][i] + totals[chunk][i]; });
      totals[chunk].store(residual_out + column);
    });
  } else if constexpr (std::is_same_v<T, Total>) {
    for_each_chunk([&](int chunk, int column) { totals[chunk] = Totals::load(x + column); });
  }

  // Weights are fetched under the sums where there are registers for them, and after the sums otherwise.
  constexpr bool kWeightsEarly = sizeof(Totals) + sizeof(Weights) <= 32;
  const auto load_columns = [](const Strided<1>& columns, int column, float absent) {
    Weights loaded = Weights::filled(absent);
    if (columns) loaded = Weights::load(columns.at<const Weight>() + column);
    return loaded;
  };
  Weights scales[kNormChunks];
  if constexpr (kWeightsEarly) {
    for_each_chunk([&](int chunk, int column) { scales[chunk] = load_columns(problem.weight, column, 1); });
  }

  const RowStatistics<kCentres> statistics(problem, [&](auto visit) {
    for_each_chunk([&](int chunk, int) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) visit(totals[chunk][i]);
    });
  });

  Weights shifts[kNormChunks];
  if constexpr (kWeightsEarly) {
    for_each_chunk([&](int chunk, int column) { shifts[chunk] = load_columns(problem.bias, column, -0.0f); });
  }
  T* out = problem.row<T>(NormProblem::kOut, offsets);
  for_each_chunk([&](int chunk, int column) {
    if constexpr (!kWeightsEarly) {
      scales[chunk] = load_columns(problem.weight, column, 1);
      shifts[chunk] = load_columns(problem.bias, column, -0.0f);
    }
    Pack<T, kCount>::of([&](int i) {
      return statistics.apply(totals[chunk][i], scales[chunk][i] + problem.weight_offset, shifts[chunk][i]);
    }).store(out + column);
  });
}

}  // namespace surekern::detail
