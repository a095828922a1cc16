// Which attention kernel serves a problem, and how it is laid out on a GPU.
#pragma once

#include "surekern/fmha/args.h"

namespace surekern::detail::fmha {

/// The kernels that work through tiles of queries, or of keys.
enum class TileKernel { none, hopper, portable, general };

/// The general kernel's block: 64 queries against tiles of 64 keys, for up to 128 columns of the output.
inline constexpr int kGeneralThreads = 256;
inline constexpr int kGeneralTile = 64;
inline constexpr int kGeneralColumns = 128;

struct GeneralPlan {
  int64_t query_tiles;
  int64_t column_slices;
  int64_t items;
  int64_t blocks;
};

inline GeneralPlan plan_general(const AttentionProblem& problem) {
  const int64_t query_tiles = problem.query_tiles(kGeneralTile);
  const int64_t column_slices = ceil_div(problem.value_size, kGeneralColumns);
  const int64_t items = problem.batch * problem.heads * query_tiles * column_slices;
  return {query_tiles, column_slices, items, lesser(items, kMaxGridBlocks)};
}

/// The Hopper and portable kernels count keys and tiles in 32 bits.
inline bool tensor_cores_serve(const AttentionProblem& problem) {
  constexpr int64_t kLargest = 1 << 30;
  return problem.suits_tensor_cores() && greater(problem.pages.pages, problem.pages.page_size) < kLargest &&
         greater(problem.q_length, problem.k_length) < kLargest &&
         double(problem.batch * problem.heads) * double(problem.query_tiles(32)) < kLargest;
}

/// The strides that the tensor memory accelerator can follow.
inline bool fits_tensor_map(const Strided<4>& array, int64_t batch, int64_t length, int64_t heads) {
  const int64_t sizes[] = {batch, length, heads};
  for (int axis = 0; axis < 3; ++axis) {
    if (sizes[axis] > 1 && (array.strides[axis] <= 0 || array.strides[axis] >= int64_t{1} << 39))
      return false;
  }
  return bool(array);
}

/// Which arrays a kernel can move in wide pieces. The others go an element at a time.
struct WideAccess {
  bool q, k, v, out;

  bool inputs() const { return q && k && v; }
};

/// Whether each row of `size` elements is whole, aligned accesses of `bytes`.
inline bool has_whole_accesses(const Strided<4>& array, int size, int bytes) {
  return array.has_aligned_runs(3, bytes) && size * size_of(array.dtype) % bytes == 0;
}

inline WideAccess portable_access(const AttentionProblem& problem) {
  const int cache_bytes = 8 * size_of(problem.k.dtype);
  return {has_whole_accesses(problem.q, problem.head_size, 16),
          has_whole_accesses(problem.k, problem.head_size, cache_bytes),
          has_whole_accesses(problem.v, problem.value_size, cache_bytes),
          has_whole_accesses(problem.out, problem.value_size, 8)};
}

inline Dims cache_shape(const AttentionProblem& problem, int size) {
  if (problem.pages) return {problem.pages.pages, problem.pages.page_size, problem.kv_heads, size};
  return {problem.batch, problem.k_length, problem.kv_heads, size};
}

inline WideAccess hopper_access(const AttentionProblem& problem) {
  const WideAccess wide = portable_access(problem);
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

/// Whether the softmax may apply `score.unit` inside its exponential, after it has found the highest score.
inline bool folds_unit(const AttentionProblem& problem) {
  const bool adds_terms = problem.slopes || (problem.mask && problem.mask.dtype != DType::boolean);
  // It rounds differently, so the kind of mask would show in an invariant call's bits.
  return !adds_terms && !problem.is_quantised() && !problem.batch_invariant && problem.score.unit > 1e-30f &&
         problem.score.unit < 1e6f;
}

/// Each kernel is compiled plain, and with options. The second serves everything, so it alone is invariant.
inline bool needs_options(const AttentionProblem& problem, WideAccess access) {
  return problem.score.caps || problem.mask || !folds_unit(problem) || !access.inputs() || !access.out;
}

/// The Hopper kernel's tiles, for `kConsumerCount` warpgroups of 64 queries each.
template <int kHead, int kValue, int kConsumerCount, int kKeyCount, bool kWithOptions>
struct HopperTiles {
  static constexpr int kHeadSize = kHead, kValueSize = kValue;
  static constexpr int kConsumers = kConsumerCount;
  static constexpr int kQueries = 64 * kConsumers;
  static constexpr int kKeys = kKeyCount;
  static constexpr bool kOptions = kWithOptions;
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

/// Calls `body(Type<Tiles>{})`. With options, only the head sizes decide, as invariance requires.
template <bool kOptions, class Body>
auto dispatch_hopper_tiles(const AttentionProblem& problem, Body body) {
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

/// The portable kernel's tiles. Each fits the 99 KiB of the smallest GPUs. Two blocks of 16 queries a warp
/// halve its reads of shared memory, where the registers allow them.
template <int kHead, int kValue, int kBlocks, int kKeyCount, bool kWithOptions, int kWarps = 4,
          int kResident = 2>
struct PortableTiles {
  static constexpr int kHeadSize = kHead, kValueSize = kValue;
  static constexpr int kRowBlocks = kBlocks;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kQueries = 16 * kRowBlocks * kWarps;
  static constexpr int kKeys = kKeyCount;
  static constexpr bool kOptions = kWithOptions;
  /// Blocks that share a multiprocessor, which caps the registers.
  static constexpr int kResidentBlocks = kResident;
};

/// Sequences that would fill at most a quarter of a large tile. They get small blocks of the portable kernel.
inline bool is_short(const AttentionProblem& problem) {
  return !problem.may_be_longer && !problem.pages &&
         greater(problem.usual_queries, problem.usual_keys()) <= 64 &&
         greater(problem.head_size, problem.value_size) <= 128;
}

template <bool kOptions, class Body>
auto dispatch_portable_tiles(const AttentionProblem& problem, Body body) {
  const int size = greater(problem.head_size, problem.value_size);
  if constexpr (kOptions) {
    if (size <= 64) return body(Type<PortableTiles<64, 64, 1, 64, true>>{});
    if (size <= 128) return body(Type<PortableTiles<128, 128, 1, 64, true>>{});
    return body(Type<PortableTiles<256, 256, 1, 32, true>>{});
  } else {
    if (is_short(problem)) {
      return size <= 64 ? body(Type<PortableTiles<64, 64, 1, 32, false, 2, 8>>{})
                        : body(Type<PortableTiles<128, 128, 1, 32, false, 2, 6>>{});
    }
    if (size <= 64) return body(Type<PortableTiles<64, 64, 2, 128, false>>{});
    if (size <= 128) return body(Type<PortableTiles<128, 128, 2, 64, false>>{});
    return body(Type<PortableTiles<256, 256, 1, 64, false>>{});
  }
}

/// The Hopper kernel has too few loading warps to copy an element at a time.
inline bool prefers_hopper(const AttentionProblem& problem) {
  if (problem.batch_invariant) return true;
  const WideAccess access = hopper_access(problem), chunks = portable_access(problem);
  if (problem.pages) return access.q && chunks.inputs();
  return access.inputs() && (!is_short(problem) || needs_options(problem, access));
}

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
