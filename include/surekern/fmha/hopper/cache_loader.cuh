// How one warp of the Hopper kernel brings a run's tiles of K or V into shared memory, last to first.
#pragma once

#include "surekern/fmha/cache_tile.cuh"
#include "surekern/fmha/hopper/shared.cuh"

namespace surekern::detail::fmha {

/// A warp calls the same public function for every run.
template <class T, class Tiles>
class HopperCacheLoader {
  using Work = QueryTile<Tiles>;

 public:
  SUREKERN_DEVICE HopperCacheLoader(const HopperParams& params, HopperShared<Tiles>& shared)
      : params_(params), problem_(params.common.problem), shared_(shared) {}

  /// TMA fills with zeros past the array's edge, but not past a sequence's. Those rows of V may be NaN, which
  /// a weight of 0 would not hide, so the warp copies such a tile itself.
  template <bool kOfValues>
  SUREKERN_DEVICE void load_mapped(const Work& work) {
#pragma unroll 1
    for (int left = work.key_tiles, key = work.last_tile_key; left > 0; --left, key = work.key_after(key)) {
      auto& tile = tile_of<kOfValues>(cursor_.stage);
      const int page = page_of_own_piece(work, key, Tiles::kKeys);
      Barrier& full = (kOfValues ? shared_.v_ring : shared_.k_ring).claim(cursor_);
      // Finding the next item takes as long as starting two tiles on small pages, or four where memory is
      // busy.
      if (!kOfValues && left == lesser(work.key_tiles, Tiles::kOptions && work.reads_keys_alone ? 4 : 2) &&
          leads_warp())
        shared_.wants_work.arrive();
      if (!(kOfValues || Tiles::kIsLatent) || has_no_stray_rows(work, key)) {
        start_mapped(tile, kOfValues ? params_.v_map : params_.k_map, work, key, page, full,
                     panels_of<Tiles>(tile, kOfValues ? problem_.value_size : problem_.head_size));
      } else {
#pragma unroll 1
        for (int half = 0; half < 2; ++half) start_copying<false>(tile, kOfValues, work, key, half);
        finish_copies();
        hand_over(full);
      }
      cursor_.advance(stages_of<Tiles>(params_));
    }
  }

  /// Warps 0 and 1 take the halves of K's tiles, and 2 and 3 those of V's.
  SUREKERN_DEVICE void load_halves(const Work& work, int warp) {
    if constexpr (Tiles::kHeadSize == Tiles::kValueSize) {
      load_halves(warp < 2 ? tile_of<false>(0) : tile_of<true>(0), work, warp);
    } else {
      warp < 2 ? load_halves(tile_of<false>(0), work, warp) : load_halves(tile_of<true>(0), work, warp);
    }
  }

 private:
  using TileCursor = Cursor<Tiles::kStages>;
  static constexpr int kHalf = Tiles::kKeys / 2;

  static SUREKERN_DEVICE int lane() { return (Tiles::kOptions ? fresh_thread_number() : threadIdx.x) % 32; }

  template <bool kOfValues>
  SUREKERN_DEVICE auto& tile_of(int stage) const {
    if constexpr (kOfValues) {
      return shared_.stage(stage).v;
    } else {
      return shared_.stage(stage).k;
    }
  }

  /// With a stage to spare, the next half is on its way while one is finished.
  template <class Tile>
  SUREKERN_DEVICE void load_halves(Tile& in_first_stage, const Work& work, int warp) {
    constexpr int kAhead = Tiles::kStages > 2;
    const bool of_values = warp >= 2, is_mapped = params_.loading == CacheLoading::widened;
    const int half = warp % 2;
    auto& ring = of_values ? shared_.v_ring : shared_.k_ring;
    const auto tile_at = [&](TileCursor at) -> Tile& {
      return *reinterpret_cast<Tile*>(reinterpret_cast<char*>(&in_first_stage) +
                                      at.stage * Tiles::kStageBytes);
    };
#pragma unroll 1
    for (int step = -kAhead, first_key = work.last_tile_key; step < work.key_tiles;
         ++step, first_key = work.key_after(first_key)) {
      if (step + kAhead < work.key_tiles) {
        TileCursor next = cursor_;
        if (kAhead && step >= 0) next.advance(stages_of<Tiles>(params_));
        const int page = is_mapped ? page_of_own_piece(work, first_key + half * kHalf, kHalf) : -1;
        ring.claim(next);
        if (is_mapped) {
          start_pieces<true>(tile_at(next), {half * kHalf, (half + 1) * kHalf},
                             of_values ? params_.v_map : params_.k_map, work, first_key, page,
                             shared_.float8_landed[warp][next.stage]);
        } else {
          start_copying<true>(tile_at(next), of_values, work, first_key, half);
        }
      }
      end_copy_group();
      if (step < 0) continue;

      Tile& tile = tile_at(cursor_);
      if (is_mapped) {
        // A paged call skips no tile.
        const Interval<int> rows = work.keys.shifted(step * Tiles::kKeys - work.last_tile_key);
        shared_.float8_landed[warp][cursor_.stage].wait(cursor_.lap);
#pragma unroll 1
        for (int row = half * kHalf + lane(); row < (half + 1) * kHalf; row += 32)
          rows.holds(row) ? widen_row<T>(tile, row) : clear_row(tile, row);
      } else {
        finish_copy_groups<kAhead>();
        if (problem_.is_quantised() && has_chunks(of_values)) widen_filled<T, 64>(tile, 32 * half + lane());
      }
      hand_over(ring.full(cursor_));
      cursor_.advance(stages_of<Tiles>(params_));
    }
  }

  /// Lane l loads piece l of `count` keys on pages. One without a visible key lies outside the cache: zeros.
  SUREKERN_DEVICE int page_of_own_piece(const Work& work, int first_key, int count) const {
    const int key = first_key + lane() * params_.piece_keys;
    if (!problem_.pages || key >= first_key + count ||
        work.keys.within({key, key + params_.piece_keys}).empty())
      return -1;
    return problem_.pages.checked_page(work.index, unsigned(key) / unsigned(problem_.pages.page_size));
  }

  /// Whether TMA would bring only the sequence's visible rows, and zeros.
  SUREKERN_DEVICE bool has_no_stray_rows(const Work& work, int first_key) const {
    const Interval<int> tile{first_key, lesser(first_key + Tiles::kKeys, int(problem_.k_length))},
        seen = work.keys.within(tile);
    if (work.keys.covers(tile)) return true;
    const unsigned piece = params_.piece_keys;
    return problem_.pages && unsigned(seen.begin) % piece == 0 && unsigned(seen.end) % piece == 0;
  }

  template <class Tile>
  SUREKERN_DEVICE void start_mapped(Tile& tile, const CUtensorMap& map, const Work& work, int first_key,
                                    int page, Barrier& full, int panels) const {
    if (problem_.pages)
      return start_pieces<false>(tile, {0, Tiles::kKeys}, map, work, first_key, page, full, panels);
    if (leads_warp())
      start_tile_load(tile, map, {work.index, first_key, work.kv_head}, full, work.reads_keys_alone, panels);
  }

  template <bool kFloat8, class Tile>
  SUREKERN_DEVICE void start_pieces(Tile& tile, Interval<int> rows, const CUtensorMap& map, const Work& work,
                                    int first_key, int page, Barrier& landed,
                                    int panels = Tile::kPanels) const {
    const int row_bytes = ceil_div(panels, 1 + kFloat8) * (Tile::kPanelBytes / Tile::kRows);
    if (leads_warp()) landed.arrive_expecting((rows.end - rows.begin) * row_bytes);
    const int row = rows.begin + lane() * params_.piece_keys,
              on_page = unsigned(first_key + row) % unsigned(problem_.pages.page_size);
    __syncwarp();  // the barrier expects the bytes before any land
    if (row < rows.end)
      start_piece_load<kFloat8>(tile, row, map, {page, on_page, work.kv_head}, landed, work.reads_keys_alone,
                                panels);
  }

  SUREKERN_DEVICE bool has_chunks(bool of_values) const {
    return of_values ? params_.chunks.v : params_.chunks.k;
  }

  /// By the lanes themselves. Only with `kAnyRows` may they be narrow, or float8.
  template <bool kAnyRows, class Tile>
  SUREKERN_DEVICE void start_copying(Tile& tile, bool of_values, const Work& work, int first_key,
                                     int half) const {
    const Strided<4>& cache = of_values ? problem_.v : problem_.k;
    const TileExtent extent =
        work.key_extent(first_key, of_values ? problem_.value_size : problem_.head_size);
    const bool is_wide = !kAnyRows || has_chunks(of_values);
    const int thread = 32 * half + lane();
    if (kAnyRows && problem_.is_quantised()) {
      start_filling<T, 64>(tile, problem_.rows_of<Float8>(cache, work.index, work.kv_head), is_wide,
                           first_key, extent, thread);
    } else if (problem_.pages || !is_wide) {
      start_filling<T, 64>(tile, problem_.rows_of<T>(cache, work.index, work.kv_head), is_wide, first_key,
                           extent, thread);
    } else {
      start_copying_rows<64, false>(tile, DenseRows<T>(cache, work.index, work.kv_head), first_key, extent,
                                    thread);
    }
  }

  const HopperParams& params_;
  const AttentionProblem& problem_;
  HopperShared<Tiles>& shared_;
  TileCursor cursor_;
};

}  // namespace surekern::detail::fmha
