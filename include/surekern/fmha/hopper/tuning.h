// How the Hopper kernel is laid out on a GPU.
#pragma once

#include "surekern/fmha/items.h"

namespace surekern::detail::fmha {

inline Dims cache_shape(const AttentionProblem& problem, int size) {
  if (problem.pages) return {problem.pages.pages, problem.pages.page_size, problem.kv_heads, size};
  return {problem.batch, problem.k_length, problem.kv_heads, size};
}

inline WideAccess hopper_access(const AttentionProblem& problem) {
  const WideAccess wide = chunk_access(problem);
  // TMA copies a page in runs of eight rows.
  const bool follows_pages = problem.pages.page_size % 8 == 0;
  const Dims cache = cache_shape(problem, 0);
  const auto fits = [&](const Strided<4>& array, int size) {
    return follows_pages && has_whole_accesses(array, size, 16) &&
           fits_tensor_map(array, cache[0], cache[1], cache[2]);
  };
  return {wide.q && fits_tensor_map(problem.q, problem.batch, problem.q_length, problem.heads),
          fits(problem.k, problem.head_size), fits(problem.v, problem.value_size), wide.out};
}

inline constexpr Features kServedByPlainHopper = kRowFeatures | Features{Feature::paged};

/// The Hopper kernel's tiles, for `kConsumerCount` warpgroups of 64 queries each.
template <int kHead, int kValue, int kConsumerCount, int kKeyCount, bool kWithOptions>
struct HopperTiles {
  static constexpr int kHeadSize = kHead, kValueSize = kValue;
  static constexpr int kConsumers = kConsumerCount;
  static constexpr int kQueries = 64 * kConsumers;
  static constexpr int kKeys = kKeyCount;
  static constexpr bool kOptions = kWithOptions;
  static constexpr Features kServes = kOptions ? kServedWithOptions : kServedByPlainHopper;
  static constexpr int kThreads = 128 * (1 + kConsumers);
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;
  /// A second set of weights lets a warpgroup's softmax run under its own product too, where registers allow.
  static constexpr bool kOverlapsSoftmax = kConsumers == 2 && kValue <= 128;

  /// Shared memory goes first to tiles of K and V in flight, which hide the latency of device memory.
  static constexpr int kTileBytes = 224 << 10;
  static constexpr int kQueryBytes = kQueries * round_up(kHead, 64) * 2;
  static constexpr int kStageBytes = kKeys * (round_up(kHead, 64) + round_up(kValue, 64)) * 2;
  static constexpr int kStages = lesser((kTileBytes - kQueryBytes) / kStageBytes, 4);
  static constexpr int kQueryStages = lesser((kTileBytes - kStages * kStageBytes) / kQueryBytes, 4);
};

/// For narrow heads, whose registers allow it. A third consumer hides more of the softmax, which saves
/// `percent` of a query's time, but wastes more of a tile at a sequence's end and along a causal diagonal.
inline bool prefers_three_consumers(const AttentionProblem& problem, int percent) {
  const auto work_with = [&](int64_t tile) {
    const int64_t queries = problem.usual_queries;
    return (problem.is_packed() ? queries + tile / 2 : round_up(queries, tile)) +
           (problem.right >= 0 ? tile : 0);
  };
  return (100 - percent) * work_with(192) < 100 * work_with(128);
}

/// With options, only the head sizes decide, as invariance requires.
template <bool kOptions, class Body>
auto dispatch_hopper_sizes(const AttentionProblem& problem, Body body) {
  const int size = greater(problem.head_size, problem.value_size);
  if constexpr (!kOptions) {
    if (size <= 64 && prefers_three_consumers(problem, 20))
      return body(Type<HopperTiles<64, 64, 3, 128, false>>{});
    if (size > 64 && size <= 96 && prefers_three_consumers(problem, 18)) {
      return body(Type<HopperTiles<96, 96, 3, 96, false>>{});
    }
  }
  if (size <= 64) return body(Type<HopperTiles<64, 64, 2, 128, kOptions>>{});
  if (size <= 128) return body(Type<HopperTiles<128, 128, 2, 128, kOptions>>{});
  if (size <= 192 && problem.value_size <= 128) return body(Type<HopperTiles<192, 128, 2, 128, kOptions>>{});
  return body(Type<HopperTiles<256, 256, 2, kOptions ? 64 : 80, kOptions>>{});
}

inline bool is_plain_on_hopper(const AttentionProblem& problem) {
  return kServedByPlainHopper.covers(features_of(problem)) && hopper_access(problem).all();
}

/// Calls `body(Type<Tiles>{})`.
template <class Body>
auto dispatch_hopper_tiles(const AttentionProblem& problem, Body body) {
  return is_plain_on_hopper(problem) ? dispatch_hopper_sizes<false>(problem, body)
                                     : dispatch_hopper_sizes<true>(problem, body);
}

}  // namespace surekern::detail::fmha
