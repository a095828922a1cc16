// The Hopper kernel's loading warps, one each for K, Q and V. The first also chooses the block's work.
//
// Where TMA cannot load K and V, two warps copy half of each tile: a fourth helps with K, and Q's with V.
#pragma once

#include "surekern/fmha/cache_tile.cuh"
#include "surekern/fmha/hopper/shared.cuh"
#include "surekern/fmha/results.cuh"

namespace surekern::detail {

/// Each public function is the whole life of one warp.
template <class T, class Tiles>
class HopperLoader {
 public:
  SUREKERN_DEVICE HopperLoader(const HopperParams& params, HopperShared<Tiles>& shared)
      : params_(params), problem_(params.common.problem), shared_(shared) {}

  /// An item is taken only when the last one's keys are on their way, so the soonest free block gets it.
  SUREKERN_DEVICE void schedule_and_load_keys() {
    Cursor<Tiles::kStages> slot;
    for (int item = blockIdx.x; item < params_.common.items().items; item = next_item(item)) {
      const QueryTile described = describe_item<Tiles>(params_.common, item);
      if (described.key_tiles == 0) {
        store_blank<T>(params_.common, described, 0, Tiles::kQueries);
        if (kDrawsEarly) draw_ticket(item);
        continue;
      }
      const QueryTile& work = publish(described);
      for_each_key_tile(work, [&](int first_key) {
        auto& tile = shared_.k[slot.stage];
        const int page = page_of_own_piece(work, first_key);
        Barrier& full = shared_.k_ring.claim(slot);
        if (kDrawsEarly && first_key == work.last_tile_key - (work.key_tiles - 1) * Tiles::kKeys)
          draw_ticket(item);
        if (copies_halves()) {
          start_keys(tile, work, first_key, 0);
          hand_over(full);
        } else {
          start_mapped(tile, params_.k_map, work, first_key, page, full);
        }
        slot.advance();
      });
    }
    publish({});
  }

  SUREKERN_DEVICE void help_with_keys() {
    if (!copies_halves()) return;
    Cursor<Tiles::kStages> slot;
    for_each_work([&](const QueryTile& work) {
      for_each_key_tile(work, [&](int first_key) {
        Barrier& full = shared_.k_ring.claim(slot);
        start_keys(shared_.k[slot.stage], work, first_key, 1);
        hand_over(full);
        slot.advance();
      });
    });
  }

  SUREKERN_DEVICE void load_queries() {
    Cursor<Tiles::kQueryStages> slot;
    Cursor<Tiles::kStages> value_slot;
    for_each_work([&](const QueryTile& work) {
      const bool is_mapped = !Tiles::kOptions || params_.common.wide.q;
      const auto corner = [&](int consumer) {
        return TileCorner{problem_.is_packed() ? 0 : work.index, work.first_row + 64 * consumer, work.head};
      };
      // With one slot, a load starts only just before it is needed.
      if (Tiles::kQueryStages == 1 && is_mapped && leads()) {
#pragma unroll
        for (int consumer = 0; consumer < Tiles::kConsumers; ++consumer) {
          prefetch_tile<SwizzledTile<64, Tiles::kHeadSize>>(params_.q_map, corner(consumer));
        }
      }
#pragma unroll 1
      for (int consumer = 0; consumer < Tiles::kConsumers; ++consumer) {
        auto& tile = shared_.q[consumer][slot.stage];
        Barrier& full = shared_.q_rings[consumer].claim(slot);
        if (is_mapped) {
          if (leads()) start_tile_load(tile, params_.q_map, corner(consumer), full);
        } else {
          gather_rows<32, T>(tile, DenseRows<T>(problem_.q, work.index, work.head), corner(consumer).row,
                             {0, work.queries - 64 * consumer, problem_.head_size}, lane());
          hand_over(full);
        }
      }
      slot.advance();
      if (!copies_halves()) return;
      for_each_key_tile(work, [&](int first_key) {
        Barrier& full = shared_.v_ring.claim(value_slot);
        start_values(shared_.v[value_slot.stage], work, first_key, 1);
        hand_over(full);
        value_slot.advance();
      });
    });
  }

  /// TMA fills with zeros past the array's edge, but not past a sequence's. Those rows of V may be NaN, which
  /// a weight of 0 would not hide, so the warp copies such a tile itself.
  SUREKERN_DEVICE void load_values() {
    Cursor<Tiles::kStages> slot;
    for_each_work([&](const QueryTile& work) {
      for_each_key_tile(work, [&](int first_key) {
        auto& tile = shared_.v[slot.stage];
        const int page = page_of_own_piece(work, first_key);
        Barrier& full = shared_.v_ring.claim(slot);
        if (!copies_halves() && has_no_stray_rows(work, first_key)) {
          start_mapped(tile, params_.v_map, work, first_key, page, full);
        } else {
#pragma unroll 1
          for (int half = 0; half < (copies_halves() ? 1 : 2); ++half)
            start_values(tile, work, first_key, half);
          hand_over(full);
        }
        slot.advance();
      });
    });
  }

 private:
  /// While the last tile's copies are issued, which takes long on small pages. The other variant has no
  /// register to spare.
  static constexpr bool kDrawsEarly = !Tiles::kOptions;

  static SUREKERN_DEVICE int lane() { return threadIdx.x % 32; }
  static SUREKERN_DEVICE bool leads() { return lane() == 0; }

  SUREKERN_DEVICE bool copies_halves() const { return Tiles::kOptions && params_.copies_halves; }

  /// Lane l loads piece l of a paged tile. One without a visible key lies outside the cache: zeros.
  SUREKERN_DEVICE int page_of_own_piece(const QueryTile& work, int first_key) const {
    const int key = first_key + lane() * params_.piece_keys;
    if (!problem_.pages || copies_halves() || key >= first_key + Tiles::kKeys ||
        work.keys.within({key, key + params_.piece_keys}).empty())
      return -1;
    return problem_.pages.checked_page(work.index, unsigned(key) / unsigned(problem_.pages.page_size));
  }

  /// Whether TMA would bring only the sequence's visible rows, and zeros.
  SUREKERN_DEVICE bool has_no_stray_rows(const QueryTile& work, int first_key) const {
    const KeyRange<int> tile{first_key, lesser(first_key + Tiles::kKeys, int(problem_.k_length))},
        seen = work.keys.within(tile);
    if (work.keys.covers(tile)) return true;
    const unsigned piece = params_.piece_keys;
    return problem_.pages && unsigned(seen.begin) % piece == 0 && unsigned(seen.end) % piece == 0;
  }

  template <class Tile>
  SUREKERN_DEVICE void start_mapped(Tile& tile, const CUtensorMap& map, const QueryTile& work, int first_key,
                                    int page, Barrier& full) const {
    if (!problem_.pages) {
      if (leads()) start_tile_load(tile, map, {work.index, first_key, work.kv_head}, full);
      return;
    }
    if (leads()) full.arrive_expecting(sizeof tile);
    const int row = lane() * params_.piece_keys,
              slot = unsigned(first_key + row) % unsigned(problem_.pages.page_size);
    __syncwarp();  // the barrier expects the bytes before any land
    if (row < Tiles::kKeys) start_piece_load(tile, row, map, {page, slot, work.kv_head}, full);
  }

  template <class Tile>
  SUREKERN_DEVICE void start_keys(Tile& tile, const QueryTile& work, int first_key, int half) const {
    start_copying(tile, problem_.k, params_.chunks.k, work, work.key_extent(first_key, problem_.head_size),
                  first_key, half);
  }

  template <class Tile>
  SUREKERN_DEVICE void start_values(Tile& tile, const QueryTile& work, int first_key, int half) const {
    start_copying(tile, problem_.v, params_.chunks.v, work, work.key_extent(first_key, problem_.value_size),
                  first_key, half);
  }

  /// By the lanes themselves. Only the variant with options meets narrow rows and float8.
  template <class Tile>
  SUREKERN_DEVICE void start_copying(Tile& tile, const Strided<4>& cache, bool has_chunks,
                                     const QueryTile& work, TileExtent extent, int first_key,
                                     int half) const {
    const bool is_wide = !Tiles::kOptions || has_chunks;
    const int thread = 32 * half + lane();
    if (Tiles::kOptions && problem_.is_quantised()) {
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

  /// The first lane's ticket, plus the number of blocks, is the next item.
  SUREKERN_DEVICE void draw_ticket(int& ticket) const {
    int* counter = params_.common.scratch.counter;
    // ptxas would share an atomicAdd among the lanes, and wait for it here.
    if (counter && leads()) ticket = atomicInc(reinterpret_cast<unsigned*>(counter), INT32_MAX);
  }

  SUREKERN_DEVICE int next_item(int ticket) const {
    if (!kDrawsEarly) draw_ticket(ticket);
    return uniform(ticket) + gridDim.x;
  }

  /// For a tile that the lanes have written themselves.
  static SUREKERN_DEVICE void hand_over(Barrier& full) {
    finish_copies();
    publish_to_async_units();
    __syncwarp();  // every lane's part is there
    if (leads()) full.arrive();
  }

  SUREKERN_DEVICE const QueryTile& publish(const QueryTile& described) {
    QueryTile& work = shared_.work[work_slot_.stage];
    Barrier& full = shared_.work_ring.claim(work_slot_);
    if (leads()) {
      work = described;
      full.arrive();
    }
    __syncwarp();  // this warp reads it too
    work_slot_.advance();
    return work;
  }

  template <class Body>
  SUREKERN_DEVICE void for_each_work(Body body) {
    for (;; work_slot_.advance()) {
      shared_.work_ring.wait_until_full(work_slot_);
      const QueryTile& work = shared_.work[work_slot_.stage];
      if (work.key_tiles == 0) return;
      body(work);
      shared_.work_ring.release(work_slot_);
    }
  }

  template <class Body>
  static SUREKERN_DEVICE void for_each_key_tile(const QueryTile& work, Body body) {
#pragma unroll 1
    for (int left = work.key_tiles, key = work.last_tile_key; left > 0; --left, key -= Tiles::kKeys)
      body(key);
  }

  const HopperParams& params_;
  const AttentionProblem& problem_;
  HopperShared<Tiles>& shared_;
  Cursor<HopperShared<Tiles>::kWorkStages> work_slot_;
};

}  // namespace surekern::detail
