// From a warp's 16 rows of products q.k to their scores: the options and the visible range.
#pragma once

#include "surekern/cuda/math.cuh"
#include "surekern/cuda/mma.cuh"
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

/// For the thread's two rows. `distances` are from the tile's first key.
template <class Scores>
SUREKERN_DEVICE void add_alibi(Scores& scores, const float (&slopes)[2], const int64_t (&distances)[2]) {
  const float own[] = {float(distances[0] - Scores::first_column()),
                       float(distances[1] - Scores::first_column())};
#pragma unroll
  for (int i = 0; i < Scores::kCount; ++i) {
    const int half = Scores::half_of(i);
    scores.values[i] =
        ScoreRule::with_alibi(scores.values[i], slopes[half], own[half] - float(Scores::column_of(i)));
  }
}

/// All but the mask. The scores then lack `params.softmax_unit()`, and the factor that is returned for an
/// additive mask to apply.
template <class Math, class Scores, class Params, class Tile>
SUREKERN_DEVICE float apply_options(Scores& scores, const Params& params, const Tile& tile, int row,
                                    int first_key, bool reads_mask) {
  const AttentionProblem& problem = params.problem;
  const ScoreRule rule{problem.score.caps, tile.cap_factor, tile.unit};
  if (rule.caps) rule.cap<Math, Scores::kCount>(scores.values);
  if (params.folds_unit) return 1;
  if (reads_mask && problem.mask.dtype != DType::boolean && !problem.slopes) return rule.unit;
  rule.scale<Scores::kCount>(scores.values);
  if (!problem.slopes) return 1;
  const int rows[] = {row + Scores::row(0), row + Scores::row(1)};
  const int64_t distance = tile.position - first_key;
  add_alibi(scores, {tile.slope_of(problem, rows[0]), tile.slope_of(problem, rows[1])},
            {distance + tile.row_of(rows[0]).query, distance + tile.row_of(rows[1]).query});
  return 1;
}

}  // namespace surekern::detail::fmha
