// The producers: the Hopper kernel's first four warps. One chooses the block's work, and the others load Q, K
// and V.
//
// Where TMA alone cannot load K and V, each of the four also takes half of every tile of one of them.
#pragma once

#include "surekern/fmha/epilogue.cuh"
#include "surekern/fmha/hopper/cache_loader.cuh"
#include "surekern/fmha/scheduling.cuh"

namespace surekern::detail::fmha {

template <class T, class Tiles>
class HopperLoader {
 public:
  SUREKERN_DEVICE HopperLoader(const HopperParams& params, HopperShared<Tiles>& shared)
      : params_(params), problem_(params.common.problem), shared_(shared), cache_(params, shared) {}

  /// Warps that load halves of equal tiles run the same code, because four copies would overflow the
  /// instruction cache. Elsewhere each has its own, which takes fewer registers.
  template <int kFirstWarp = 0>
  SUREKERN_DEVICE void run(int warp) {
    constexpr int kAlike = !kMayLoadHalves ? 1 : Tiles::kHeadSize == Tiles::kValueSize ? 4 : 2;
    if constexpr (kFirstWarp + kAlike < 4) {
      if (warp >= kFirstWarp + kAlike) return run<kFirstWarp + kAlike>(warp);
    }
    work_among<kFirstWarp, kAlike>();
  }

 private:
  enum { kScheduler, kKeys, kQueries, kValues };
  static constexpr bool kMayLoadHalves = Tiles::kOptions && !Tiles::kIsLatent;
  using Work = QueryTile<Tiles>;
  using WorkCursor = Cursor<HopperShared<Tiles>::kWorkStages>;

  template <int kFirstWarp, int kAlike>
  SUREKERN_DEVICE void work_among() {
    const bool loads_halves = kMayLoadHalves && params_.loading != CacheLoading::mapped;
#pragma unroll 1
    for (uint32_t done = 0;; ++done) {
      const int warp = kFirstWarp | (kAlike > 1 ? uniform(fresh_thread_number() / 32) & (kAlike - 1) : 0);
      const WorkCursor cursor = WorkCursor::after(done);
      if (warp == kScheduler) publish_work(done);
      shared_.work_ring.wait_until_full(cursor);
      const Work& work = shared_.work[cursor.stage];
      if (work.key_tiles == 0) return;

      if (warp == kQueries && uniform(work.earlier_levels) == 0)
        load_queries(work, Cursor<Tiles::kQueryStages>::after(work.turn));
      if (loads_halves) {
        if constexpr (kMayLoadHalves) cache_.load_halves(work, warp);
      } else if (warp == kKeys) {
        cache_.template load_mapped<false>(work);
      } else if (warp == kValues) {
        if constexpr (!Tiles::kIsLatent) cache_.template load_mapped<true>(work);
      } else if (warp == kScheduler) {
        shared_.wants_work.wait(done % 2);  // so that the soonest free block gets the next item
      }
      shared_.work_ring.release(cursor);
    }
  }

  /// The next run of the block's item, or the first of its next item that has keys, or else the end of its
  /// work.
  SUREKERN_DEVICE void publish_work(uint32_t done) {
    const WorkCursor cursor = WorkCursor::after(done);
    Barrier& full = shared_.work_ring.claim(cursor);
    Work& work = *held_in_register(&shared_.work[cursor.stage]);
    const Work& last = *held_in_register(&shared_.work[WorkCursor::after(done - 1).stage]);
    const bool goes_on = done > 0 && uniform(last.level) != kEndsItem;
    if (leads_warp()) {
#pragma unroll 1
      for (int chunk = 0; goes_on && chunk < int(sizeof work / sizeof(uint4)); ++chunk)
        reinterpret_cast<uint4*>(&work)[chunk] = reinterpret_cast<const uint4*>(&last)[chunk];
      work.key_tiles = 0;
      work.turn = done == 0 ? 0 : (last.turn + !goes_on) % (2 * Tiles::kQueryStages);
    }
    // While the plans are made, a rehearsal brings this code into the caches. Cold, it takes three times as
    // long.
#pragma unroll 1
    for (int turn = done > 0 ? 1 : params_.common.scratch.plans ? -1 : 0;; ++turn) {
      const bool rehearses = turn < 0;
      if (!goes_on) {
        if (turn == 0) wait_for_earlier_kernels();
        const int item = turn <= 0 ? blockIdx.x * !rehearses : next_item();
        if (!rehearses && item >= params_.common.items()) break;
        describe_item<T>(params_.common, params_.common.scratch.plans && !rehearses, item, work);
      }
      if (rehearses && leads_warp()) work.rows = work.later_tiles.end = 0;
      __syncwarp();  // a rehearsal has neither keys nor results
      take_run(params_.common, work);
      if (uniform(work.key_tiles) > 0) break;
      store_empty_item<T>(params_.common, work, 0, Tiles::kQueries);
    }
    if (leads_warp()) full.arrive();
  }

  /// Without a counter, the blocks take the items in turn.
  SUREKERN_DEVICE int next_item() const {
    auto* counter = reinterpret_cast<unsigned*>(params_.common.scratch.counter);
    int item = 0;
    // ptxas would share an atomicAdd among the lanes.
    if (leads_warp())
      item = shared_.item = (counter ? atomicInc(counter, INT32_MAX) : shared_.item) + gridDim.x;
    return uniform(item);
  }

  SUREKERN_DEVICE void load_queries(const Work& work, Cursor<Tiles::kQueryStages> cursor) {
    const bool is_mapped = !Tiles::kOptions || (params_.common.wide.q && !uniform(work.is_packed()));
    const auto corner = [&](int consumer) {
      return TileCorner{problem_.is_packed() ? 0 : work.index, work.first_row + 64 * consumer, work.head};
    };
    // With one stage, a load starts only just before it is needed.
    if (Tiles::kQueryStages == 1 && is_mapped && leads_warp()) {
#pragma unroll
      for (int consumer = 0; consumer < Tiles::kScorers; ++consumer) {
        prefetch_tile<SwizzledTile<64, Tiles::kHeadSize>>(params_.q_map, corner(consumer));
      }
    }
#pragma unroll 1
    for (int consumer = 0; consumer < Tiles::kScorers; ++consumer) {
      auto& tile = shared_.q(consumer, cursor.stage);
      Barrier& full = shared_.q_rings[consumer].claim(cursor);
      if (is_mapped) {
        if (leads_warp())
          start_tile_load(tile, params_.q_map, corner(consumer), full, false,
                          panels_of<Tiles>(tile, problem_.head_size));
        continue;
      }
      const QueryRows<T, Tiles> rows{problem_.q, work};
      const TileExtent extent{0, work.queries - 64 * consumer, problem_.head_size};
      if (params_.chunks.q) {
        start_copying_scattered_rows<32>(tile, rows, 64 * consumer, extent, fresh_thread_number() % 32);
        finish_copies();
      } else {
        gather_rows<32, T>(tile, rows, 64 * consumer, extent, fresh_thread_number() % 32);
      }
      hand_over(full);
    }
  }

  const HopperParams& params_;
  const AttentionProblem& problem_;
  HopperShared<Tiles>& shared_;
  HopperCacheLoader<T, Tiles> cache_;
};

}  // namespace surekern::detail::fmha
