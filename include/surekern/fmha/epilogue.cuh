// The epilogue: writing a tile's outputs and lse, straight from the accumulators.
#pragma once

#include "surekern/cuda/accumulator_rows.cuh"
#include "surekern/fmha/means.cuh"
#include "surekern/fmha/query_tile.cuh"
#include "surekern/fmha/softmax.cuh"

namespace surekern::detail::fmha {

/// By a whole warp, for the rows in [first, end) that see no key or are no queries.
template <class T>
SUREKERN_DEVICE void store_blank(const TensorCoreParams& params, const QueryTile& tile, int first, int end) {
  const AttentionProblem& problem = params.problem;
  const int lane = fresh_thread_number() % 32;
  const auto blank = Pack<T, 4>::filled(tile.valid ? 0 : kNaN);
  end = lesser(end, tile.rows);
#pragma unroll 1
  for (int row = first + lane / 16; row < end; row += 2) {
    T* to = static_cast<T*>(tile.out) + row * problem.out.strides[1];
    if (params.wide.out) {
#pragma unroll 1
      for (int column = lane % 16 * 4; column < problem.value_size; column += 64) blank.store(to + column);
    } else {
#pragma unroll 1
      for (int column = lane % 16; column < problem.value_size; column += 16) {
        to[column * problem.out.strides[3]] = blank.element(0);
      }
    }
  }
#pragma unroll 1
  for (int row = first + lane; problem.lse && row < end; row += 32) {
    tile.lse[row * problem.lse.strides[1]] =
        row < tile.queries ? tile.sink : RowTotal::blank(tile.valid).lse();
  }
  __syncwarp();  // lanes leave these loops at different times
}

/// What is left of the softmax of a thread's two rows, in one register. Of the four lanes that share them,
/// two keep the rows' factors, and two their lse. The whole warp calls each function.
class RowEnds {
 public:
  RowEnds() = default;

  SUREKERN_DEVICE RowEnds(const OnlineSoftmax& softmax, float unit, const TensorCoreParams& params,
                          const QueryTile& tile) {
    const RowTotal totals[] = {softmax.total(0, unit), softmax.total(1, unit)};
    RowTotal total = half() ? totals[1] : totals[0];
    if (params.problem.sinks) total.add_sink(tile.sink);
    kept_ = has_lse() ? total.lse() : total.factor();
  }

  SUREKERN_DEVICE float factor(int of_half) const { return __shfl_sync(kWholeWarp, kept_, of_half, 4); }

  /// Whether this lane has the lse of the row `half()`.
  static SUREKERN_DEVICE bool has_lse() { return threadIdx.x % 4 >= 2; }
  static SUREKERN_DEVICE int half() { return threadIdx.x % 2; }
  SUREKERN_DEVICE float lse() const { return kept_; }

 private:
  float kept_;
};

/// By a whole warp, for its 16 rows from `first` on.
template <class T, bool kOptions, class Outputs>
SUREKERN_DEVICE void store_results(const TensorCoreParams& params, const QueryTile& tile, int first,
                                   RowEnds ends, const Outputs& outputs) {
  const AttentionProblem& problem = params.problem;
  const int queries = tile.queries, padding = tile.rows - queries;
  T* const out = static_cast<T*>(tile.out);
  const float factors[] = {ends.factor(0), ends.factor(1)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first + Outputs::row(half), columns = row < queries ? problem.value_size : 0;
    const auto word = [&, factor = factors[half] * (kOptions ? tile.v_scale : 1.0f)](int eight) {
      const int i = 4 * eight + 2 * half;
      return pack_means<T>(outputs.values[i] * factor, outputs.values[i + 1] * factor);
    };
    T* to = out + row * problem.out.strides[1];
    if (!kOptions || params.wide.out) {
      store_row_wide<Outputs::kColumns>(to, columns, word);
    } else {
      store_row_narrow<Outputs::kColumns>(to, problem.out.strides[3], columns, word);
    }
  }
  if (problem.lse) {
    const int row = first + Outputs::row(ends.half());
    if (ends.has_lse() && row < queries) tile.lse[row * problem.lse.strides[1]] = ends.lse();
  }
  if (__any_sync(kWholeWarp, padding > 0)) store_blank<T>(params, tile, greater(first, queries), first + 16);
}

}  // namespace surekern::detail::fmha
