// From a warp's 16 rows of products q.k to their scores: the options, the mask and the visible range.
#pragma once

#include "surekern/cuda/math.cuh"
#include "surekern/cuda/mma.cuh"
#include "surekern/fmha/query_tile.cuh"
#include "surekern/fmha/softmax.cuh"

namespace surekern::detail::fmha {

/// Sets the scores outside each row's range to -inf. By selection, because they may be NaN.
/// `row` is the warp's first in the tile.
template <class Scores, class Tile>
SUREKERN_DEVICE void hide_scores(Scores& scores, const Tile& tile, int row, int first_key) {
  // One bit for each of the thread's columns, which the GPU turns into predicates several at a time.
  const auto columns_before = [&](int key) {
    const int column = greater(lesser(key - first_key - Scores::first_column(), Scores::kColumns), 0);
    return (uint64_t{1} << (column / 8 * 2 + lesser(column % 8, 2))) - 1;
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Interval<int> visible = tile.visible(row + Scores::row(half));
    const uint64_t bits = columns_before(visible.end) & ~columns_before(visible.begin);
    uint32_t words[] = {uint32_t(bits), uint32_t(bits >> 32)};
    asm("" : "+r"(words[0]), "+r"(words[1]));
#pragma unroll
    for (int bit = 0; bit < Scores::kCount / 2; ++bit) {
      if (!(words[bit / 32] & 1u << bit % 32)) scores.values[bit / 2 * 4 + 2 * half + bit % 2] = -kInfinity;
    }
  }
}

/// `corner` is the distance between the warp's first row and its first column.
template <class Scores>
SUREKERN_DEVICE void add_alibi(Scores& scores, float slope, int64_t corner) {
  const int64_t distance = corner + (Scores::row(0) - Scores::first_column());
  const float distances[] = {float(distance), float(distance + 8)};
#pragma unroll
  for (int i = 0; i < Scores::kCount; ++i) {
    scores.values[i] = ScoreRule::with_alibi(scores.values[i], slope,
                                             distances[Scores::half_of(i)] - float(Scores::column_of(i)));
  }
}

/// To one of the thread's two rows: loading both at once would need too many registers.
template <class Entry, class Scores>
SUREKERN_DEVICE void add_mask(Scores& scores, int half, const Entry* entries, int64_t stride, int keys) {
#pragma unroll
  for (int i = 0; i < Scores::kCount; ++i) {
    const int column = Scores::column_of(i);
    if (Scores::half_of(i) == half) {
      const Entry entry = column < keys ? entries[column * stride] : Entry{};
      scores.values[i] = ScoreRule::with_mask(scores.values[i], ScoreRule::mask_term(entry));
    }
  }
}

/// Leaves scores that lack only `params.softmax_unit()`.
template <class Scores>
SUREKERN_DEVICE void apply_options(Scores& scores, const TensorCoreParams& params, const QueryTile& tile,
                                   int row, int first_key) {
  const AttentionProblem& problem = params.problem;
  const ScoreRule rule{problem.score.caps, tile.cap_factor, tile.unit};
  rule.cap<TensorCoreMath, Scores::kCount>(scores.values);
  if (!params.folds_unit) {
    rule.scale<Scores::kCount>(scores.values);
    if (problem.slopes) add_alibi(scores, tile.slope, tile.position + (row - first_key));
  }
  if (problem.mask && !tile.clear.covers(tile.keys.within({first_key, first_key + Scores::kColumns}))) {
    const int own_key = first_key + Scores::first_column();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = tile.first_row + lesser(row + Scores::row(half), tile.queries - 1);
      const int64_t offset = problem.mask.offset(tile.index, tile.head, query, own_key);
      dispatch_mask(problem.mask.dtype, [&](auto type) {
        add_mask(scores, half, problem.mask.at<const typename decltype(type)::type>() + offset,
                 problem.mask.strides[3], int(problem.k_length) - own_key);
      });
    }
  }
}

/// `open` is `tile.visible_to_all(row, 16)`, or a part of it: tiles inside it hide nothing.
template <bool kOptions, class Scores>
SUREKERN_DEVICE void finish_scores(Scores& scores, const TensorCoreParams& params, const QueryTile& tile,
                                   int row, int first_key, Interval<int> open) {
  if constexpr (kOptions) apply_options(scores, params, tile, row, first_key);
  if (!open.covers({first_key, first_key + Scores::kColumns})) hide_scores(scores, tile, row, first_key);
}

}  // namespace surekern::detail::fmha
