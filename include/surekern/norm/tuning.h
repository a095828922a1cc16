// How the norms are laid out on a GPU.
#pragma once

#include "surekern/cuda/read_ahead.h"
#include "surekern/cuda/spans.h"
#include "surekern/norm/args.h"

namespace surekern::detail::norm {

/// The variants of resident.cuh, and then those of buffered.cuh.
enum class NormKernel { resident, spread, in_rounds, buffered, general };

/// What is left to do with a normalised value: the weight, also a mean and a bias, everything, or everything
/// and a division into float8.
enum class Finish { scales, shifts, anything, to_float8 };

/// A larger block would be alone on its multiprocessor, which would idle during its sums.
inline constexpr int kNormMaxThreads = 512;
/// Smaller blocks leave the GPU waiting for its block scheduler.
inline constexpr int kNormLeastThreads = 128;
inline constexpr int kNormMaxBlocks = 8;

struct NormPlan {
  NormKernel kernel;
  /// A row goes to `spans` spans of `lanes` lanes in each of a cluster's blocks, in each of `rounds`. These
  /// fix the order of the sums, so they depend only on the width, the types and the GPU.
  int lanes, spans, blocks_per_row, rounds;

  int64_t rows, blocks;
  int cluster_bits;
  /// In one block.
  int threads_per_row, rows_per_block;
  float per_column;
  /// The weight and the bias are of the `column_type`, and their whole chunks are one access each.
  bool has_aligned_columns;
  Finish finish;
  ReadAhead ahead[2];  ///< In x and in the second input.

  // Only if buffered:
  /// In a warp.
  int subwarps;
  /// A subwarp's, for x and for the second input, and in all.
  int buffer_bytes[2], subwarp_bytes;
  /// A warp stores its short rows as one run, because a row's ends would be many small stores.
  bool joins_rows;

  /// A block's shared memory is its buffers, and then a row's first rounds, which wait there between the
  /// passes.
  int buffers_bytes, parked_rounds, shared_bytes;
};

inline bool starts_on_a_chunk(const Strided<1>& array, int chunk) {
  return !array || array.has_aligned_runs(0, lesser(chunk * size_of(array.dtype), 16));
}

/// Whether every row can be accessed in whole, aligned chunks.
template <int kArrays>
bool has_whole_chunks(const NormRows<kArrays>& problem, int chunk) {
  for (int array = 0; array < kArrays; ++array) {
    const Strided<1>& rows = problem.arrays[array];
    const int step = rows.dtype == DType::float32 ? 4 : chunk;
    if (rows && !(starts_on_a_chunk(rows, chunk) && problem.rows.steps_by(array, step))) return false;
  }
  return (problem.width & (chunk - 1)) == 0;
}

inline bool has_no_gaps(const NormProblem& problem, int array) {
  const bool rows_touch =
      problem.rows.rank == 1 && problem.rows.strides[0][array] == problem.width * problem.groups;
  return !problem.arrays[array] || (rows_touch && problem.arrays[array].strides[0] == 1);
}

inline void plan_buffers(const NormProblem& problem, const Spans& spans, NormPlan& plan) {
  const Strided<1>& second = problem.arrays[NormProblem::kSecond];
  const bool is_usual =
      plan.has_aligned_columns && problem.column_type() == problem.arrays[NormProblem::kX].dtype;
  plan.kernel =
      is_usual && plan.rounds == 1 && !problem.quantises() ? NormKernel::buffered : NormKernel::general;
  plan.subwarps = 32 / plan.lanes;
  plan.buffer_bytes[0] = spans.buffer_bytes(16);
  plan.buffer_bytes[1] =
      second ? spans.buffer_bytes(16 * size_of(second.dtype) / size_of(problem.arrays[NormProblem::kX].dtype))
             : 0;
  constexpr int kMostJoinedLanes = 4;
  plan.joins_rows = plan.lanes <= kMostJoinedLanes && has_no_gaps(problem, NormProblem::kOut) &&
                    has_no_gaps(problem, NormProblem::kResidualOut);
  plan.subwarp_bytes = plan.buffer_bytes[0] + plan.buffer_bytes[1];
}

inline NormPlan plan_norm(const NormProblem& problem, const GpuFacts& gpu) {
  const int element_bytes = size_of(problem.arrays[NormProblem::kX].dtype), chunk = 16 / element_bytes;
  const Spans spans(problem.width, element_bytes);
  // Float32 totals beside 16-bit x take twice the registers.
  const int most_spans = kNormMaxThreads / 32 / (size_of(problem.total_type()) / element_bytes);

  NormPlan plan{};
  plan.lanes = spans.lanes;
  plan.spans = int(spans.count);
  plan.rounds = plan.blocks_per_row = 1;
  if (spans.count > most_spans) {
    const int64_t blocks = ceil_div<int64_t>(spans.count, most_spans);
    plan.blocks_per_row = gpu.has_clusters ? 1 << bits_for(lesser<int64_t>(blocks, kNormMaxBlocks)) : 1;
    plan.rounds = int(ceil_div<int64_t>(blocks, plan.blocks_per_row));
    plan.spans = int(ceil_div(spans.count, int64_t{plan.blocks_per_row} * plan.rounds));
  }
  plan.rows = problem.row_count();
  plan.cluster_bits = bits_for(plan.blocks_per_row);
  plan.per_column = 1 / float(problem.width);
  const auto is_aligned = [&](const Strided<1>& columns) {
    return starts_on_a_chunk(columns, chunk) && (!columns || columns.dtype == problem.column_type());
  };
  plan.has_aligned_columns = is_aligned(problem.weight) && is_aligned(problem.bias) &&
                             (problem.groups == 1 || problem.width % chunk == 0);
  plan.finish = problem.quantises()               ? Finish::to_float8
                : problem.weight_offset != 0      ? Finish::anything
                : problem.centres || problem.bias ? Finish::shifts
                                                  : Finish::scales;

  // Spreading pays while all the threads run at once.
  constexpr int64_t kSpreadThreads = 1024;
  plan.threads_per_row = plan.lanes * plan.spans;
  const bool is_rare = plan.rounds > 1 && problem.column_type() != problem.arrays[NormProblem::kX].dtype;
  if (is_rare || !plan.has_aligned_columns || !has_whole_chunks(problem, chunk)) {
    plan_buffers(problem, spans, plan);
  } else if (plan.rounds > 1) {
    plan.kernel = NormKernel::in_rounds;
  } else if (plan.blocks_per_row == 1 && 2 * plan.threads_per_row <= kNormMaxThreads &&
             plan.rows * 2 * plan.threads_per_row <= gpu.multiprocessors * kSpreadThreads) {
    plan.kernel = NormKernel::spread;
    plan.threads_per_row *= 2;
  }
  plan.rows_per_block = plan.blocks_per_row > 1 ? 1 : ceil_div(kNormLeastThreads, plan.threads_per_row);
  plan.blocks = ceil_div<int64_t>(plan.rows, plan.rows_per_block) * plan.blocks_per_row;
  plan.shared_bytes = plan.buffers_bytes =
      plan.threads_per_row / plan.lanes * plan.rows_per_block * plan.subwarp_bytes;
  if (plan.rounds > 1) {
    const int round_bytes =
        plan.threads_per_row * plan.rows_per_block * kSpanChunks * chunk * size_of(problem.total_type());
    plan.parked_rounds =
        lesser(plan.rounds - 1, (gpu.shared_bytes_per_block - plan.buffers_bytes) / round_bytes);
    plan.shared_bytes += plan.parked_rounds * round_bytes;
  }
  for (int input : {NormProblem::kX, NormProblem::kSecond}) {
    if (plan.rounds == 1 && problem.arrays[input] && has_no_gaps(problem, input))
      plan.ahead[input] =
          ReadAhead(problem.extents[input], plan.blocks, problem.arrays[NormProblem::kSecond] ? 2 : 1);
  }
  return plan;
}

}  // namespace surekern::detail::norm
