// Which attention kernel serves a problem, and how it is laid out on a GPU.
#pragma once

#include "surekern/fmha/args.h"

namespace surekern::detail {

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
  const int64_t query_tiles = ceil_div<int64_t>(problem.q_length, kGeneralTile);
  const int64_t column_slices = ceil_div(problem.value_size, kGeneralColumns);
  const int64_t items = problem.batch * problem.heads * query_tiles * column_slices;
  return {query_tiles, column_slices, items, lesser(items, kMaxGridBlocks)};
}

/// The Hopper kernel's tiles, for head sizes up to `kSize` and `kWarpgroups` consumers of 64 queries each.
template <int kSize, int kWarpgroups>
struct HopperTiles {
  static constexpr int kHeadSize = kSize;
  static constexpr int kConsumers = kWarpgroups;
  static constexpr int kQueries = 64 * kConsumers;
  static constexpr int kKeys = 128;
  /// Two of each, so that one loads while the other is in use.
  static constexpr int kStages = 2;
  static constexpr int kThreads = 128 * (1 + kConsumers);
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;
};

/// For heads of up to 64, whose registers allow it. A third consumer hides more of the softmax, which is
/// worth about a tenth, but wastes more of a tile at a sequence's end and, if causal, along the diagonal.
inline bool prefers_three_consumers(const AttentionProblem& problem) {
  const auto work_with = [&](int64_t tile) {
    return round_up(problem.q_length, tile) + (problem.causal ? tile : 0);
  };
  return 10 * work_with(192) < 11 * work_with(128);
}

/// What the tensor memory accelerator can address: contiguous heads, and rows on 16-byte boundaries.
inline bool fits_tensor_map(const Strided<4>& array, int64_t batch, int64_t length, int64_t heads) {
  const int64_t sizes[] = {batch, length, heads};
  for (int axis = 0; axis < 3; ++axis) {
    if (sizes[axis] > 1 && (array.strides[axis] <= 0 || array.strides[axis] >= int64_t{1} << 39))
      return false;
  }
  return array.has_aligned_runs(3, 16);
}

inline bool hopper_serves(const AttentionProblem& problem) {
  constexpr int64_t kLargest = 1 << 30;  // positions and tile numbers are 32-bit
  const bool sizes_fit = problem.k_length > 0 && greater(problem.q_length, problem.k_length) < kLargest &&
                         problem.batch * problem.heads * ceil_div<int64_t>(problem.q_length, 64) < kLargest;
  const bool heads_fit = greater(problem.head_size, problem.value_size) <= 128 && problem.value_size % 8 == 0;
  // It finds the highest score before it scales, and folds log2(e) into the scale.
  const bool scale_fits = problem.scale > 1e-30f && problem.scale < 1e6f;
  return problem.q.dtype != DType::float32 && !problem.mask && sizes_fit && heads_fit && scale_fits &&
         fits_tensor_map(problem.q, problem.batch, problem.q_length, problem.heads) &&
         fits_tensor_map(problem.k, problem.batch, problem.k_length, problem.kv_heads) &&
         fits_tensor_map(problem.v, problem.batch, problem.k_length, problem.kv_heads) &&
         problem.out.has_aligned_runs(3, 16);
}

/// An item is one tile of queries for one head. Items go section by section, a section being as many heads
/// as keep their keys in L2. Within a section the last queries, which see the most keys, go first.
struct HopperPlan {
  int query_tiles;
  int all_heads;
  int section_heads;
  int items;
  int blocks;

  struct Item {
    int flat_head;
    int query_tile;
  };

  SUREKERN_HOST_DEVICE Item item(int number) const {
    const int first_head = number / (section_heads * query_tiles) * section_heads;
    const int heads = lesser(section_heads, all_heads - first_head);
    const int in_section = number - first_head * query_tiles;
    return {first_head + in_section % heads, query_tiles - 1 - in_section / heads};
  }
};

inline HopperPlan plan_hopper(const AttentionProblem& problem, int tile_queries, const GpuFacts& gpu) {
  HopperPlan plan;
  plan.query_tiles = int(ceil_div<int64_t>(problem.q_length, tile_queries));
  plan.all_heads = int(problem.batch * problem.heads);
  // L2 is two halves that each cache what their own multiprocessors read, and Q and the output pass through.
  const int64_t kv_bytes = problem.k_length * (problem.head_size + problem.value_size) * 2;
  const int64_t kv_heads = problem.causal ? greater<int64_t>(gpu.l2_bytes / 3 / kv_bytes, 1) : 1;
  plan.section_heads = int(lesser<int64_t>(kv_heads * (problem.heads / problem.kv_heads), plan.all_heads));
  plan.items = plan.all_heads * plan.query_tiles;
  plan.blocks = lesser(plan.items, gpu.multiprocessors);
  return plan;
}

}  // namespace surekern::detail
