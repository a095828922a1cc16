// The norms' gradients on a GPU.
//
// A block keeps its columns and works through its part of the rows, so the weight's and the bias's sums stay
// in registers. The next row comes into shared memory or L2 meanwhile.
#pragma once

#include "surekern/cuda/part_sums.cuh"
#include "surekern/norm/backward/args.h"
#include "surekern/norm/backward/columns.cuh"
#include "surekern/norm/backward/sums.cuh"
#include "surekern/norm/sums.cuh"

namespace surekern::detail::norm {

/// `over_row(add)` calls `add(columns, sums)` for all of the thread's columns of the row.
template <class OverRow>
SUREKERN_DEVICE RowGradient find_row_gradient(const NormGradientProblem& problem,
                                              const NormGradientPlan& plan, RowSummer& summer,
                                              OverRow over_row) {
  const auto sum = [&](auto add) { return summer.sum(over_row(add)); };
  const float4 raw = sum([](auto& columns, float4& sums) { columns.add_raw(sums); });
  RowStatistics row(problem, plan.per_column, {raw.x, raw.y});
  float products = fmaf(raw.w, row.inverse_deviation, __fmul_rn(raw.z, row.offset));
  if (__builtin_expect(for_any_row(row.is_rough), 0)) {
    const float4 centred = sum([&](auto& columns, float4& sums) { columns.add_centred(sums, row); });
    if (row.is_rough) row.refine(problem, {centred.x, centred.y});
    const float4 exact = sum([&](auto& columns, float4& sums) { columns.add_products(sums, row); });
    if (row.is_rough) products = exact.x;
  }
  return {problem, row, plan.per_column, raw.z, products};
}

/// For rows that a cluster cannot hold. A block takes a whole one.
template <class Types>
__global__ void __launch_bounds__(kNormMaxThreads / 2, 1)
    norm_row_gradients_kernel(const __grid_constant__ NormGradientProblem problem,
                              const __grid_constant__ NormGradientPlan plan, RowGradient* rows) {
  const Division place = divide(blockIdx.x, problem.groups);
  RowSummer summer(1);
  wait_for_earlier_kernels();
  const RowGradient row = find_row_gradient(problem, plan, summer, [&](auto add) {
    float4 totals{};
#pragma unroll 1
    for (int64_t slice = 0; slice < plan.slices; ++slice) {
      GradientColumns<Types, kFewColumns, false> columns(problem, plan, place.remainder, slice);
      columns.load_weights();
      columns.load(place.quotient);
      columns.find_sigmoids();
      float4 sums{};
      add(columns, sums);
      totals = {totals.x + sums.x, totals.y + sums.y, totals.z + sums.z, totals.w + sums.w};
    }
    return totals;
  });
  if (threadIdx.x == 0) rows[blockIdx.x] = row;
}

template <class Types, int kColumns, bool kWhole>
__global__ void __launch_bounds__(gradient_threads(kColumns, sizeof(typename Types::Second)), 1)
    norm_gradients_kernel(const __grid_constant__ NormGradientProblem problem,
                          const __grid_constant__ NormGradientPlan plan,
                          const __grid_constant__ PartSums part_sums, const RowGradient* rows) {
  const Division in_group = divide(blockIdx.x, plan.slices),
                 in_part = divide(in_group.quotient, problem.groups);
  const int64_t stride = plan.parts * blockDim.y;
  RowSummer summer(plan.cluster_blocks);
  GradientColumns<Types, kColumns, kWhole> columns(problem, plan, in_part.remainder, in_group.remainder);
  wait_for_earlier_kernels();
  columns.request(in_part.quotient * blockDim.y + threadIdx.y, stride);
  columns.load_weights();
#pragma unroll 1
  for (int64_t first = in_part.quotient * blockDim.y; first < problem.rows.count; first += stride) {
    const int64_t row = first + threadIdx.y;
    columns.load(row);
    columns.request(row + stride, stride);
    columns.find_sigmoids();
    const auto over_row = [&](auto add) {
      float4 sums{};
      add(columns, sums);
      return sums;
    };
    columns.finish(rows ? rows[row * problem.groups + in_part.remainder]
                        : find_row_gradient(problem, plan, summer, over_row));
  }
  finish_copies();  // of the zeros that stand for a row past the last
  const int64_t part = divide(fresh_block_number(), plan.slices * problem.groups).quotient;
#pragma unroll 1
  for (int plane = 0; plane < (Types::kGates ? 1 : part_sums.planes); ++plane) {
    if (part_sums.totals[plane]) columns.store_sums(plane, part_sums.at(part, plane, columns.slice_first()));
  }
  summer.finish();
}

template <class T>
Status launch_norm_gradients(const NormGradientProblem& problem, void* scratch, Cuda cuda) {
  return dispatch_norm_types<T>(problem, [&](auto types) -> Status {
    using Types = decltype(types);
    KernelFacts facts;
    SUREKERN_TRY(kernel_facts<norm_gradients_kernel<Types, kFewColumns, true>>(facts));
    const NormGradientPlan plan = plan_norm_gradients(problem, facts.gpu);
    RowGradient* const rows = plan.finds_rows_first() ? static_cast<RowGradient*>(scratch) : nullptr;
    const PartSums sums =
        problem.part_sums(plan.parts, static_cast<char*>(scratch) + row_gradient_bytes(problem, plan));
    const int shared_bytes = table_bytes(problem, plan);
    if (rows) {
      SUREKERN_TRY(launch<norm_row_gradients_kernel<Types>>(
          {problem.row_count(), dim3(plan.threads_per_row), shared_bytes}, cuda, problem, plan, rows));
    }
    const Grid grid{plan.blocks, dim3(plan.threads_per_row, plan.rows_per_block), shared_bytes,
                    plan.cluster_blocks};
    constexpr int kMostColumns = sizeof(typename Types::Second) == 2 ? kManyColumns : kFewColumns;
    SUREKERN_TRY(dispatch_size<kFewColumns, kMostColumns>(plan.columns, [&](auto columns) {
      constexpr int kColumns = decltype(columns)::value;
      return plan.has_whole_chunks
                 ? launch<norm_gradients_kernel<Types, kColumns, true>>(grid, cuda, problem, plan, sums, rows)
                 : launch<norm_gradients_kernel<Types, kColumns, false>>(grid, cuda, problem, plan, sums,
                                                                         rows);
    }));
    return add_parts(sums, cuda);
  });
}

template <class T>
Status normalise_backward(const NormBackwardArgs<T>& args, Function function, Cuda cuda) {
  return run_checked(args, function, cuda, [&](const NormGradientProblem& problem, auto type) {
    return launch_norm_gradients<typename decltype(type)::type>(problem, args.workspace.data, cuda);
  });
}

}  // namespace surekern::detail::norm
