// How decoding is laid out on a GPU.
#pragma once

#include "surekern/fmha/tuning.h"

namespace surekern::detail {

/// A warp's tiles of K and V. Three of 8 KiB let eight warps share an H100's multiprocessor, and keep far more
/// in flight than its share of the bandwidth needs, so that others make up for one that changes sequence.
template <class StoredType, int kSize>
struct DecodingTiles {
  using Stored = StoredType;
  static constexpr int kHeadSize = kSize;
  static constexpr int kRowBytes = kSize * sizeof(Stored);
  static constexpr int kKeys = kRowBytes <= 128 ? 32 : 16;
  static constexpr int kStages = kRowBytes <= 256 ? 3 : 2;
  static constexpr int kSharedBytes = kDecodingWarps * kStages * 2 * kKeys * kRowBytes;
};

/// Calls `body(Type<Tiles>{})`.
template <class T, class Body>
auto dispatch_decoding_tiles(const AttentionProblem& problem, Body body) {
  const int size = greater(problem.head_size, problem.value_size);
  if (problem.is_quantised()) return size <= 128 ? body(Type<DecodingTiles<Float8, 128>>{}) : body(Type<DecodingTiles<Float8, 256>>{});
  return dispatch_size<64, 128, 256>(size, [&](auto rounded) { return body(Type<DecodingTiles<T, decltype(rounded)::value>>{}); });
}

inline bool decoding_serves(const AttentionProblem& problem, const DecodingShape& shape) {
  const auto has_whole_chunks = [](const Strided<4>& array, int size) {
    return array.has_aligned_runs(3, 16) && size * size_of(array.dtype) % 16 == 0;
  };
  return shape.queries > 0 && tensor_cores_serve(problem) && has_whole_chunks(problem.k, problem.head_size) &&
         has_whole_chunks(problem.v, problem.value_size);
}

inline constexpr int kPartsMergeThreads = 128;

struct DecodingPlan {
  DecodingShape shape;
  int ranges;
  int64_t blocks;
  /// In the merge, a warp's lanes are `part_lanes` parts of the same columns, four columns a lane.
  int part_lanes, warps_per_sequence;
  int64_t merge_blocks;
};

inline DecodingPlan plan_decoding(const DecodingShape& shape, int shared_bytes, const GpuFacts& gpu) {
  // Registers allow two blocks, and each has a little shared memory besides.
  const int resident_blocks = 2 * (shared_bytes + 4096) <= gpu.shared_bytes_per_block ? 2 : 1;
  const int range_warps = shape.teams * shape.team_warps;
  DecodingPlan plan{shape, greater(lesser(gpu.multiprocessors * resident_blocks * kDecodingWarps / range_warps, shape.most_ranges), 1), 0, 0, 0, 0};
  plan.blocks = ceil_div<int64_t>(int64_t{plan.ranges} * range_warps, kDecodingWarps);

  plan.part_lanes = 1 << bits_for(lesser(ceil_div(plan.ranges, 4 * shape.sequences), 8));
  const int64_t items = shape.part_rows * ceil_div(shape.value_size, 128 / plan.part_lanes);
  // At most one sequence a range is split, so of many sequences most need no warp at all.
  const int64_t warps_to_fill = int64_t{gpu.multiprocessors} * 32;
  plan.warps_per_sequence = int(lesser(items, ceil_div<int64_t>(warps_to_fill, shape.sequences)));
  plan.merge_blocks = ceil_div<int64_t>(int64_t{shape.sequences} * plan.warps_per_sequence, kPartsMergeThreads / 32);
  return plan;
}

}  // namespace surekern::detail
