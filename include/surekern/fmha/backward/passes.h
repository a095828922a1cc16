// What the plans of the tensor core kernels' passes share.
#pragma once

#include "surekern/fmha/backward/args.h"
#include "surekern/fmha/items.h"

namespace surekern::detail::fmha {

/// The gradients never depend on the batch, and apply any scale alike.
inline constexpr Features kServedByPlainPasses =
    kRowFeatures | Features{Feature::extreme_scale, Feature::invariant};
inline constexpr Features kServedByPasses = kServedByPlainPasses | kScoreFeatures;

/// A block owns `kOwnRows` rows, 16 to a warp, and meets `kOtherRows` of the other pair in each step.
template <int kColumns, Pass kWhich, int kOwnRows, int kOtherRows, bool kWithOptions>
struct GradientTiles {
  static constexpr int kSize = kColumns, kRows = kOwnRows, kOthers = kOtherRows;
  static constexpr Pass kPass = kWhich;
  static constexpr bool kOptions = kWithOptions;
  static constexpr Features kServes = kOptions ? kServedByPasses : kServedByPlainPasses;
  static constexpr bool kOwnsKeys = owns_keys(kPass);
  static constexpr bool kFindsDqOrDk = kPass != Pass::values;
  static constexpr bool kFindsDv = kPass == Pass::keys_and_values || kPass == Pass::values;

  // On Hopper, shared memory goes first to the other pair's tiles in flight.
  static constexpr int kTileBytes = 220 << 10, kOwnBytes = 4 * kRows * kSize,
                       kStageBytes = 4 * kOthers * kSize;
  static constexpr int kStages = lesser((kTileBytes - kOwnBytes) / kStageBytes, 4);
  static constexpr int kOwnStages = lesser((kTileBytes - kStages * kStageBytes) / kOwnBytes, 2);
  /// Narrower products are too short to hide the other warpgroup's arithmetic.
  static constexpr bool kTakesTurns = kSize == 128;
};

/// Calls `body(Type<Tiles>{})` for each pass in turn.
template <int kSize, int kOwnRows, int kKeysAStep, int kQueriesAStep, bool kOptions, class Body>
Status for_each_pass(Body body) {
  SUREKERN_TRY(body(Type<GradientTiles<kSize, Pass::queries, kOwnRows, kKeysAStep, kOptions>>{}));
  if constexpr (kSize <= 128) {
    return body(Type<GradientTiles<kSize, Pass::keys_and_values, kOwnRows, kQueriesAStep, kOptions>>{});
  } else {
    SUREKERN_TRY(body(Type<GradientTiles<kSize, Pass::keys, kOwnRows, kQueriesAStep, kOptions>>{}));
    return body(Type<GradientTiles<kSize, Pass::values, kOwnRows, kQueriesAStep, kOptions>>{});
  }
}

inline bool tensor_cores_serve_gradients(const GradientProblem& problem) {
  return problem.is_narrow_in_16_bits() && tensor_cores_serve(problem) &&
         kServedByPasses.covers(features_of(problem)) &&
         double(problem.batch * problem.kv_heads) * double(problem.tiles(true, 32)) < 0x1p30;
}

/// Which arrays a kernel can move in wide pieces, by pair and member.
struct GradientAccess {
  bool reads[2][2], writes[2][2];
};

inline GradientAccess gradient_access(const GradientProblem& problem) {
  GradientAccess access;
  for (int of_keys = 0; of_keys < 2; ++of_keys) {
    for (int member = 0; member < 2; ++member) {
      access.reads[of_keys][member] =
          has_whole_accesses(problem.pair(of_keys, member), problem.size(member), 16);
      access.writes[of_keys][member] =
          has_whole_accesses(problem.gradient(of_keys, member), problem.size(of_keys ? member : 0), 8);
    }
  }
  return access;
}

/// As `ItemOrder`, but the last section has enough items to keep the GPU busy beside its longest.
struct BandOrder {
  ItemOrder early, last;

  SUREKERN_HOST_DEVICE int items() const { return early.items + last.items; }

  SUREKERN_HOST_DEVICE ItemOrder::Item item(int number) const {
    if (number < early.items) return early.item(number);
    const ItemOrder::Item found = last.item(number - early.items);
    return {early.all_heads + found.flat_head, found.query_tile};
  }
};

inline BandOrder order_bands(const GradientProblem& problem, bool of_keys, int tile_rows,
                             const GpuFacts& gpu) {
  const int tiles = int(problem.tiles(of_keys, tile_rows)),
            all_heads = int(problem.batch * problem.head_count(of_keys));
  const int64_t group = greater<int64_t>(problem.heads / problem.kv_heads, 1);
  const int64_t usual_others = problem.length(!of_keys) / greater<int64_t>(problem.packing.sequences, 1) + 1;
  const int64_t met_bytes =
      usual_others * (of_keys ? group : 1) * (problem.head_size + problem.value_size) * 2;
  const bool is_uneven = problem.right >= 0 || problem.mask || problem.is_packed();
  const int64_t in_l2 =
      (is_uneven ? greater<int64_t>(gpu.l2_bytes / 3 / met_bytes, 1) : 1) * (of_keys ? 1 : group);
  const int section = int(lesser<int64_t>(in_l2, greater(all_heads, 1)));
  const int last = is_uneven ? lesser(ceil_div(2 * gpu.multiprocessors, greater(tiles, 1)), all_heads) : 0;
  return {{tiles, all_heads - last, section, (all_heads - last) * tiles}, {tiles, last, last, last * tiles}};
}

}  // namespace surekern::detail::fmha
