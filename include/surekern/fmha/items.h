// What the tensor core kernels' plans share: their limits, their accesses, and the order of their work.
#pragma once

#include "surekern/cuda/access.h"
#include "surekern/fmha/args.h"
#include "surekern/fmha/features.h"

namespace surekern::detail::fmha {

/// The kernels that work through tiles of queries, or of keys.
enum class TileKernel { none, hopper, portable, general };

/// The Hopper and portable kernels count keys and tiles in 32 bits.
inline bool tensor_cores_serve(const AttentionProblem& problem) {
  constexpr int64_t kLargest = 1 << 30;
  return problem.suits_tensor_cores() && greater(problem.pages.pages, problem.pages.page_size) < kLargest &&
         greater(problem.q_length, problem.k_length) < kLargest &&
         double(problem.batch * problem.heads) * double(problem.query_tiles(32)) < kLargest;
}

/// Which arrays a kernel can move in wide pieces. The others go an element at a time.
struct WideAccess {
  bool q, k, v, out;

  bool inputs() const { return q && k && v; }
  bool all() const { return inputs() && out; }
};

/// By chunks of eight elements.
inline WideAccess chunk_access(const AttentionProblem& problem) {
  const int cache_bytes = 8 * size_of(problem.k.dtype);
  return {has_whole_accesses(problem.q, problem.head_size, 16),
          has_whole_accesses(problem.k, problem.head_size, cache_bytes),
          has_whole_accesses(problem.v, problem.value_size, cache_bytes),
          has_whole_accesses(problem.out, problem.value_size, 8)};
}

/// Whether the softmax may apply `score.unit` inside its exponential, after it has found the highest score.
/// That rounds differently, so the kind of mask would show in an invariant call's bits.
inline bool folds_unit(const AttentionProblem& problem) {
  constexpr Features kFolding =
      kRowFeatures | Features{Feature::paged, Feature::softcap, Feature::boolean_mask};
  return kFolding.covers(features_of(problem));
}

/// Each kernel is compiled plain, and with options. The plain variant also needs wide accesses.
inline constexpr Features kServedWithOptions =
    kRowFeatures | kScoreFeatures | kCacheFeatures | Features{Feature::invariant};

/// An item is one tile of queries for one head. Items go section by section, a section being as many heads
/// as keep their keys in L2. Within a section the last queries, which see the most keys, go first.
struct ItemOrder {
  int query_tiles;
  int all_heads;
  int section_heads;
  int items;

  struct Item {
    int flat_head;
    int query_tile;
  };

  /// For fewer tiles than the host could know.
  SUREKERN_HOST_DEVICE ItemOrder with_tiles(int count) const {
    return {count, all_heads, section_heads, all_heads * count};
  }

  SUREKERN_HOST_DEVICE Item item(unsigned number) const {
    const unsigned first_head = number / unsigned(section_heads * query_tiles) * section_heads;
    const unsigned heads = lesser<unsigned>(section_heads, all_heads - first_head);
    const unsigned in_section = number - first_head * query_tiles;
    return {int(first_head + in_section % heads), int(query_tiles - 1 - in_section / heads)};
  }
};

inline ItemOrder order_items(const AttentionProblem& problem, int tile_queries, const GpuFacts& gpu) {
  ItemOrder order;
  order.query_tiles = int(problem.query_tiles(tile_queries));
  order.all_heads = int(problem.batch * problem.heads);
  // Packed sequences go one after another, so only one's keys are in use at a time.
  const int64_t kv_bytes =
      greater<int64_t>(problem.usual_keys(), 1) * (problem.head_size + problem.value_size) * 2;
  // L2 is two halves that each cache what their own multiprocessors read, and Q and the output pass through.
  const bool rising = problem.right >= 0 || problem.mask || problem.is_packed();
  const int64_t kv_heads = rising ? greater<int64_t>(gpu.l2_bytes / 3 / kv_bytes, 1) : 1;
  order.section_heads = int(lesser<int64_t>(kv_heads * (problem.heads / problem.kv_heads), order.all_heads));
  order.items = order.all_heads * order.query_tiles;
  return order;
}

}  // namespace surekern::detail::fmha
