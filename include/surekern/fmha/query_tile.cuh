// A tile of queries for one head: the unit of work of the Hopper and portable kernels.
#pragma once

#include "surekern/cuda/long_sum.cuh"
#include "surekern/cuda/tile.cuh"
#include "surekern/fmha/items.h"
#include "surekern/fmha/workspace.cuh"

namespace surekern::detail::fmha {

/// What both kernels are launched with.
struct TensorCoreParams {
  AttentionProblem problem;
  ItemOrder order;
  AttentionScratch scratch;
  WideAccess wide;
  bool folds_unit;

  /// Once the workspace is filled.
  SUREKERN_DEVICE ItemOrder items() const {
    return scratch.tiles ? order.with_tiles(*scratch.tile_count) : order;
  }

  /// What the softmax still has to multiply its scores by.
  SUREKERN_DEVICE float softmax_unit() const { return folds_unit ? problem.score.unit : 1.0f; }
};

/// A `Sequence` as seen from the tile's first query, in 32 bits. Keys are taken last to first, so that the
/// nearest, which tend to score highest, set the softmax's reference.
struct alignas(16) QueryTile {
  int index, head, kv_head, first_row;
  int rows, queries;  ///< From here to the end of the sequence.
  int last_tile_key, key_tiles;
  int skipped_tiles;  ///< Between the sequence's first key and these.
  Interval<int> keys, reach;
  Interval<int> clear;  ///< For these keys the mask need not be read.
  int64_t position;
  void* out;  ///< The first row's.
  float* lse;
  float sink, slope, v_scale;
  float cap_factor, unit;  ///< Of the `ScoreRule` with the scale of k.
  bool valid;

  /// Rows past `queries` see keys too, but their results are dropped.
  SUREKERN_DEVICE Interval<int> visible(int row) const { return keys.within(reach.shifted(row)); }

  SUREKERN_DEVICE Interval<int> visible_to_all(int row, int count) const {
    return keys.within({reach.begin + row + count - 1, reach.end + row});
  }

  SUREKERN_DEVICE TileExtent key_extent(int first_key, int columns) const {
    return {keys.begin - first_key, keys.end - first_key, columns};
  }
};

/// By a whole warp. The union of what `count` queries see, and the intersection of what they have clear.
SUREKERN_DEVICE MaskSpan join_spans(const Strided<3>& spans, int index, int head, int first_row, int count) {
  MaskSpan joined{{INT32_MAX, 0}, {0, INT32_MAX}};
#pragma unroll 2
  for (int row = fresh_thread_number() % 32; row < count; row += 32) {
    const MaskSpan span = *spans.at<const MaskSpan>(index, head, first_row + row);
    joined = {{lesser(joined.seen.begin, span.seen.begin), greater(joined.seen.end, span.seen.end)},
              joined.clear.within(span.clear)};
  }
  return {
      {__reduce_min_sync(kWholeWarp, joined.seen.begin), __reduce_max_sync(kWholeWarp, joined.seen.end)},
      {__reduce_max_sync(kWholeWarp, joined.clear.begin), __reduce_min_sync(kWholeWarp, joined.clear.end)}};
}

/// By a whole warp.
template <class Tiles>
SUREKERN_DEVICE QueryTile describe_item(const TensorCoreParams& params, int number) {
  const AttentionProblem& problem = params.problem;
  const ItemOrder::Item item = params.items().item(number);
  const unsigned heads = unsigned(problem.heads), index = item.flat_head / heads;
  const auto [sequence, first] = problem.place(
      index, params.scratch.tiles ? params.scratch.tiles[item.query_tile] : item.query_tile, Tiles::kQueries);

  QueryTile tile;
  tile.index = int(sequence.index);
  tile.head = int(item.flat_head - index * heads);
  tile.kv_head = int(tile.head / (heads / unsigned(problem.kv_heads)));
  tile.first_row = int(sequence.first_row + first);
  tile.rows = int(greater<int64_t>(sequence.rows - first, 0));
  tile.queries = int(greater<int64_t>(sequence.queries - first, 0));
  tile.keys = {int(sequence.keys.begin), int(sequence.keys.end)};
  tile.reach = {int(lesser(sequence.reach.begin + first, sequence.keys.end)),
                int(lesser(sequence.reach.end + first, sequence.keys.end))};
  tile.clear = {0, INT32_MAX};
  tile.position = sequence.position + first;
  tile.out = problem.out.at<uint16_t>(tile.index, tile.first_row, tile.head);
  tile.lse = problem.lse.at<float>(tile.index, tile.first_row, tile.head);
  tile.sink = problem.sink(tile.head);
  tile.slope = Tiles::kOptions ? problem.slope(tile.head) : 0.0f;
  const ScoreRule rule =
      Tiles::kOptions ? problem.score.with_factor(problem.k_scale.at(tile.kv_head)) : ScoreRule{};
  tile.cap_factor = rule.cap_factor;
  tile.unit = rule.unit;
  tile.v_scale = Tiles::kOptions ? problem.v_scale.at(tile.kv_head) : 1.0f;
  tile.valid = sequence.valid;

  const Interval<int64_t> visible = sequence.visible(first, Tiles::kQueries);
  Interval<int> seen{int(visible.begin), int(visible.end)};
  if (Tiles::kOptions && problem.mask) {
    const MaskSpan span = join_spans(params.scratch.spans, tile.index, tile.head, tile.first_row,
                                     lesser(tile.queries, Tiles::kQueries));
    seen = seen.within(span.seen);
    tile.clear = span.clear;
    // Padding is one run that all rows share, and then even its edge needs no reading.
    if (span.clear.covers(span.seen)) tile.keys = tile.keys.within(span.seen);
  }
  tile.last_tile_key = int(sequence.tile_start(seen.end - 1, Tiles::kKeys));
  tile.key_tiles = seen.empty() ? 0 : ceil_div(tile.last_tile_key - seen.begin + Tiles::kKeys, Tiles::kKeys);
  tile.skipped_tiles = Tiles::kOptions ? unsigned(seen.begin - int(sequence.origin)) / Tiles::kKeys : 0;
  return tile;
}

/// How an item's key tiles fall into the runs of long_sum.cuh. A tile is named by the number of tiles that
/// come after it. With options, the runs count from the sequence's first key, as invariance requires.
template <class T, class Tiles>
class KeyRuns {
 public:
  SUREKERN_DEVICE explicit KeyRuns(const QueryTile& work) : work_(work) {}

  /// Not to be asked of the item's first tile.
  SUREKERN_DEVICE bool starts_at(int tile) const { return (place_of(tile) + 1) % kTiles == 0; }
  SUREKERN_DEVICE bool is_in_first(int tile) const {
    return place_of(tile) / kTiles == place_of(work_.key_tiles - 1) / kTiles;
  }
  SUREKERN_DEVICE bool are_several() const { return !is_in_first(0); }

 private:
  static constexpr unsigned kTiles = kTermsInARun<T> / (Tiles::kKeys > 64 ? 128 : Tiles::kKeys);

  SUREKERN_DEVICE unsigned place_of(int tile) const {
    return tile + (Tiles::kOptions ? work_.skipped_tiles : 0);
  }

  const QueryTile& work_;
};

}  // namespace surekern::detail::fmha
