// Which kernel finds attention's gradients, and how its passes are laid out on a GPU.
#pragma once

#include "surekern/fmha/backward/args.h"
#include "surekern/fmha/tuning.h"

namespace surekern::detail::fmha {

/// A block owns `kOwnRows` rows, 16 to a warp, and meets `kOtherRows` of the other pair in each step.
template <int kColumns, Pass kWhich, int kOwnRows, int kOtherRows, bool kWithOptions>
struct GradientTiles {
  static constexpr int kSize = kColumns, kRows = kOwnRows, kOthers = kOtherRows;
  static constexpr Pass kPass = kWhich;
  static constexpr bool kOptions = kWithOptions;
  static constexpr bool kOwnsKeys = owns_keys(kPass);
  /// Whether it finds the gradient of q or k, and of v.
  static constexpr bool kFindsFirst = kPass != Pass::values;
  static constexpr bool kFindsValues = kPass == Pass::keys_and_values || kPass == Pass::values;

  // On Hopper, shared memory goes first to the other pair's tiles in flight.
  static constexpr int kTileBytes = 220 << 10, kOwnBytes = 4 * kRows * kSize,
                       kStageBytes = 4 * kOthers * kSize;
  static constexpr int kStages = lesser((kTileBytes - kOwnBytes) / kStageBytes, 4);
  static constexpr int kOwnStages = lesser((kTileBytes - kStages * kStageBytes) / kOwnBytes, 2);
  /// Narrower products are too short to hide the other warpgroup's arithmetic.
  static constexpr bool kTakesTurns = kSize == 128;
};

inline constexpr int kHopperOwnRows = 128, kPortableOwnRows = 64;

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

/// A step is as long as the registers allow. With options, they must also hold a row of the mask.
template <class Body>
Status for_each_hopper_pass(const GradientProblem& problem, Body body) {
  const int size = greater(problem.head_size, problem.value_size);
  if (size > 128) return for_each_pass<256, kHopperOwnRows, 32, 32, true>(body);
  if (problem.score.caps || problem.slopes || problem.mask) {
    return size <= 64 ? for_each_pass<64, kHopperOwnRows, 64, 64, true>(body)
                      : for_each_pass<128, kHopperOwnRows, 64, 32, true>(body);
  }
  return size <= 64 ? for_each_pass<64, kHopperOwnRows, 128, 128, false>(body)
                    : for_each_pass<128, kHopperOwnRows, 128, 64, false>(body);
}

/// Each fits the 99 KiB of the smallest GPUs.
template <class Body>
Status for_each_portable_pass(const GradientProblem& problem, Body body) {
  const int size = greater(problem.head_size, problem.value_size);
  if (size <= 64) return for_each_pass<64, kPortableOwnRows, 64, 64, true>(body);
  if (size <= 128) return for_each_pass<128, kPortableOwnRows, 64, 32, true>(body);
  return for_each_pass<256, kPortableOwnRows, 32, 32, true>(body);
}

inline bool tensor_cores_serve_gradients(const GradientProblem& problem) {
  return tensor_cores_serve(problem) &&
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

inline bool hopper_serves_gradients(const GradientProblem& problem) {
  const GradientAccess access = gradient_access(problem);
  for (int of_keys = 0; of_keys < 2; ++of_keys) {
    for (int member = 0; member < 2; ++member) {
      if (!access.reads[of_keys][member] || !access.writes[of_keys][member] ||
          !fits_tensor_map(problem.pair(of_keys, member), problem.batch, problem.length(of_keys),
                           problem.head_count(of_keys)))
        return false;
    }
  }
  return true;
}

inline TileKernel choose_gradient_kernel(const GradientProblem& problem, AttentionKernel allowed,
                                         const GpuFacts& gpu) {
  if (allowed == AttentionKernel::general || !tensor_cores_serve_gradients(problem))
    return TileKernel::general;
  const bool takes_hopper =
      allowed == AttentionKernel::any && gpu.has_wgmma && hopper_serves_gradients(problem);
  return takes_hopper ? TileKernel::hopper : TileKernel::portable;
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
