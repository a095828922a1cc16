// What the Hopper kernel's producers and consumers share.
#pragma once

#include "surekern/cuda/tma.cuh"
#include "surekern/cuda/wgmma.cuh"
#include "surekern/fmha/hopper/cap_series.cuh"
#include "surekern/fmha/query_tile.cuh"

namespace surekern::detail::fmha {

struct HopperParams {
  CUtensorMap q_map, k_map, v_map, mask_map;
  TensorCoreParams common;
  CapSeries cap_series;
  /// TMA copies a tile in pieces of this many keys, each of which lies on one page.
  int piece_keys;
  /// Of K and V. A mask's rows take the place of the last ones.
  int stages;
  /// Where TMA cannot serve, pairs of warps copy the tiles of K and V, in whole chunks if they can.
  WideAccess chunks;
  CacheLoading loading;
  bool maps_mask;
};

template <class Tiles, bool kIsLatent = Tiles::kIsLatent>
struct HopperStage {
  SwizzledTile<Tiles::kKeys, Tiles::kHeadSize> k;
  SwizzledTile<Tiles::kKeys, Tiles::kValueSize> v;
};

template <class Tiles>
struct HopperStage<Tiles, true> {
  SwizzledTile<Tiles::kKeys, Tiles::kHeadSize> k;
};

/// What the consumer that has the scores of wide heads tells the other, thread to thread.
template <class Tiles>
struct Relay {
  uint4 weights[Tiles::kKeys / 16][128];
  /// Half of a `Rescale`, and `RowEnds`.
  float2 factor_and_ends[128];
};

template <class Tiles>
struct alignas(1024) HopperControl {
  /// A consumer holds two at a time, and the rest let the loaders run ahead.
  static constexpr int kWorkStages = Tiles::kControlBytes > 1024 ? 8 : 4;

  QueryTile<Tiles> work[kWorkStages];  ///< One without key tiles ends the block's work.
  Ring<Tiles::kQueryStages> q_rings[Tiles::kScorers];
  Ring<Tiles::kStages> k_ring, v_ring;
  Ring<kWorkStages> work_ring;
  Ring<1> relay_ring;
  Barrier wants_work;                        ///< The keys of the last run are nearly all on their way.
  Barrier float8_landed[4][Tiles::kStages];  ///< Each loading warp's half of a tile.
  Barrier mask_landed[Tiles::kMasks ? 4 * Tiles::kScorers : 1];  ///< Each warp's rows.
  int item;  ///< The last that the block has taken. The one thread that uses it has no register to spare.

  /// By one thread. Tiles are released by one lane of each warp, and work by every thread that reads it.
  SUREKERN_DEVICE void init(int warps_per_tile) {
    for (auto& ring : q_rings) ring.init(1, 4);
    k_ring.init(warps_per_tile, 4 * (Tiles::kIsLatent ? Tiles::kConsumers : Tiles::kScorers));
    v_ring.init(warps_per_tile, 4 * Tiles::kConsumers);
    work_ring.init(1, Tiles::kThreads);
    item = blockIdx.x;
    wants_work.init(1);
    if constexpr (Tiles::kIsWide) relay_ring.init(128, 128);
    if constexpr (Tiles::kMasks) {
      for (Barrier& landed : mask_landed) landed.init(1);
    }
    if (warps_per_tile > 1) {
      for (auto& of_warp : float8_landed) {
        for (Barrier& landed : of_warp) landed.init(1);
      }
    }
    publish_to_async_units();
  }
};

/// Laid out as `Tiles` counts it.
template <class Tiles>
struct HopperShared : HopperControl<Tiles> {
  using Queries = SwizzledTile<64, Tiles::kHeadSize>;
  static_assert(sizeof(HopperControl<Tiles>) <= Tiles::kControlBytes &&
                sizeof(HopperStage<Tiles>) == Tiles::kStageBytes);
  static_assert(!Tiles::kIsWide || sizeof(Relay<Tiles>) == Tiles::kRelayBytes);

  SUREKERN_DEVICE Queries& q(int consumer, int stage) {
    return at<Queries>(Tiles::kControlBytes)[consumer * Tiles::kQueryStages + stage];
  }
  SUREKERN_DEVICE Relay<Tiles>& relay() { return *at<Relay<Tiles>>(Tiles::bytes(0) - Tiles::kRelayBytes); }
  SUREKERN_DEVICE HopperStage<Tiles>& stage(int number) {
    return at<HopperStage<Tiles>>(Tiles::bytes(0))[number];
  }

 private:
  template <class Part>
  SUREKERN_DEVICE Part* at(int offset) {
    return reinterpret_cast<Part*>(reinterpret_cast<char*>(this) + offset);
  }
};

/// That are loaded and multiplied, of rows of `size`. TMA is slow to fill whole panels of a wide tile with
/// zeros.
template <class Tiles, class Tile>
SUREKERN_DEVICE int panels_of(const Tile&, int size) {
  return Tiles::kIsWide ? greater(ceil_div(size, kPanelColumns), kFewestPanels) : Tile::kPanels;
}

template <class Tiles>
SUREKERN_DEVICE int stages_of(const HopperParams& params) {
  return Tiles::kMasks ? params.stages : Tiles::kStages;
}

}  // namespace surekern::detail::fmha
