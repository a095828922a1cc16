// What the Hopper kernel's producers and consumers share.
#pragma once

#include "surekern/cuda/tma.cuh"
#include "surekern/fmha/hopper/cap_series.cuh"
#include "surekern/fmha/query_tile.cuh"

namespace surekern::detail::fmha {

/// How tiles of K and V reach shared memory: by TMA alone; or in halves, each a warp's, that TMA brings as
/// float8 or that the warp copies.
enum class CacheLoading { mapped, widened, copied };

struct HopperParams {
  CUtensorMap q_map, k_map, v_map;
  TensorCoreParams common;
  CapSeries cap_series;
  /// TMA copies a tile in pieces of this many keys, each of which lies on one page.
  int piece_keys;
  /// Where TMA cannot serve, pairs of warps copy the tiles of K and V, in whole chunks if they can.
  WideAccess chunks;
  CacheLoading loading;
};

template <class Tiles>
struct HopperShared {
  /// A consumer holds two at a time, and the rest let the loaders run ahead.
  static constexpr int kWorkStages = 8;

  SwizzledTile<64, Tiles::kHeadSize> q[Tiles::kConsumers][Tiles::kQueryStages];
  SwizzledTile<Tiles::kKeys, Tiles::kHeadSize> k[Tiles::kStages];
  SwizzledTile<Tiles::kKeys, Tiles::kValueSize> v[Tiles::kStages];
  QueryTile work[kWorkStages];  ///< One without key tiles ends the block's work.
  Ring<Tiles::kQueryStages> q_rings[Tiles::kConsumers];
  Ring<Tiles::kStages> k_ring, v_ring;
  Ring<kWorkStages> work_ring;
  Barrier wants_work;                        ///< The keys of the last item are nearly all on their way.
  Barrier float8_landed[4][Tiles::kStages];  ///< Each loading warp's half of a tile.
  int item;  ///< The last that the block has taken. The one thread that uses it has no register to spare.

  /// By one thread. Tiles are released by one lane of each warp, and work by every thread that reads it.
  SUREKERN_DEVICE void init(int warps_per_tile) {
    for (auto& ring : q_rings) ring.init(1, 4);
    k_ring.init(warps_per_tile, 4 * Tiles::kConsumers);
    v_ring.init(warps_per_tile, 4 * Tiles::kConsumers);
    work_ring.init(1, Tiles::kThreads);
    item = blockIdx.x;
    wants_work.init(1);
    if (warps_per_tile > 1) {
      for (auto& of_warp : float8_landed) {
        for (Barrier& landed : of_warp) landed.init(1);
      }
    }
    publish_to_async_units();
  }
};

}  // namespace surekern::detail::fmha
