// The producers: the Hopper kernel's first four warps. One chooses the block's work, and the others load Q, K
// and V.
//
// Where TMA alone cannot load K and V, each of the four also takes half of every tile of one of them.
#pragma once

#include "surekern/fmha/epilogue.cuh"
#include "surekern/fmha/hopper/cache_loader.cuh"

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
    constexpr int kAlike = !Tiles::kOptions ? 1 : Tiles::kHeadSize == Tiles::kValueSize ? 4 : 2;
    if constexpr (kFirstWarp + kAlike < 4) {
      if (warp >= kFirstWarp + kAlike) return run<kFirstWarp + kAlike>(warp);
    }
    work_among<kFirstWarp, kAlike>();
  }

 private:
  enum { kScheduler, kKeys, kQueries, kValues };
  using WorkCursor = Cursor<HopperShared<Tiles>::kWorkStages>;

  template <int kFirstWarp, int kAlike>
  SUREKERN_DEVICE void work_among() {
    const bool loads_halves = Tiles::kOptions && params_.loading != CacheLoading::mapped;
#pragma unroll 1
    for (uint32_t done = 0;; ++done) {
      const int warp = kFirstWarp | (kAlike > 1 ? uniform(fresh_thread_number() / 32) & (kAlike - 1) : 0);
      const WorkCursor cursor = WorkCursor::after(done);
      if (warp == kScheduler) publish_work(cursor, done == 0);
      shared_.work_ring.wait_until_full(cursor);
      const QueryTile& work = shared_.work[cursor.stage];
      if (work.key_tiles == 0) return;

      if (warp == kQueries) load_queries(work, Cursor<Tiles::kQueryStages>::after(done));
      if (loads_halves) {
        cache_.load_halves(work, warp);
      } else if (warp == kKeys) {
        cache_.load_keys(work);
      } else if (warp == kValues) {
        cache_.load_values(work);
      } else if (warp == kScheduler) {
        shared_.wants_work.wait(done % 2);  // so that the soonest free block gets the next item
      }
      shared_.work_ring.release(cursor);
    }
  }

  /// The block's next item that has keys, or else one that ends its work.
  SUREKERN_DEVICE void publish_work(WorkCursor cursor, bool is_first) {
    for (int item = is_first ? blockIdx.x : next_item(); item < params_.common.items().items;
         item = next_item()) {
      const QueryTile described = describe_item<Tiles>(params_.common, item);
      if (described.key_tiles > 0) return publish(cursor, described);
      store_blank<T>(params_.common, described, 0, Tiles::kQueries);
    }
    publish(cursor, {});
  }

  SUREKERN_DEVICE void publish(WorkCursor cursor, const QueryTile& work) {
    Barrier& full = shared_.work_ring.claim(cursor);
    if (leads_warp()) {
      shared_.work[cursor.stage] = work;
      full.arrive();
    }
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

  SUREKERN_DEVICE void load_queries(const QueryTile& work, Cursor<Tiles::kQueryStages> cursor) {
    const bool is_mapped = !Tiles::kOptions || params_.common.wide.q;
    const auto corner = [&](int consumer) {
      return TileCorner{problem_.is_packed() ? 0 : work.index, work.first_row + 64 * consumer, work.head};
    };
    // With one stage, a load starts only just before it is needed.
    if (Tiles::kQueryStages == 1 && is_mapped && leads_warp()) {
#pragma unroll
      for (int consumer = 0; consumer < Tiles::kConsumers; ++consumer) {
        prefetch_tile<SwizzledTile<64, Tiles::kHeadSize>>(params_.q_map, corner(consumer));
      }
    }
#pragma unroll 1
    for (int consumer = 0; consumer < Tiles::kConsumers; ++consumer) {
      auto& tile = shared_.q[consumer][cursor.stage];
      Barrier& full = shared_.q_rings[consumer].claim(cursor);
      if (is_mapped) {
        if (leads_warp()) start_tile_load(tile, params_.q_map, corner(consumer), full);
      } else {
        gather_rows<32, T>(tile, DenseRows<T>(problem_.q, work.index, work.head), corner(consumer).row,
                           {0, work.queries - 64 * consumer, problem_.head_size}, fresh_thread_number() % 32);
        hand_over(full);
      }
    }
  }

  const HopperParams& params_;
  const AttentionProblem& problem_;
  HopperShared<Tiles>& shared_;
  HopperCacheLoader<T, Tiles> cache_;
};

}  // namespace surekern::detail::fmha
