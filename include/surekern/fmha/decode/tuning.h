// How decoding is laid out on a GPU.
#pragma once

#include "surekern/core/divisor.h"
#include "surekern/fmha/tuning.h"

namespace surekern::detail {

/// A warp's tiles of K and V. Three of 8 KiB let eight warps share an H100's multiprocessor, and keep far
/// more in flight than its share of the bandwidth needs, so that others make up for one that changes
/// sequence.
template <class StoredType, int kSize, bool kWithOptions>
struct DecodingTiles {
  static constexpr bool kOptions = kWithOptions;
  using Stored = StoredType;
  static constexpr int kHeadSize = kSize;
  static constexpr int kRowBytes = kSize * sizeof(Stored);
  static constexpr int kKeys = kRowBytes <= 128 ? 32 : 16;
  static constexpr int kStages = kRowBytes <= 256 ? 3 : 2;
  static constexpr int kSharedBytes = kDecodingWarps * kStages * 2 * kKeys * kRowBytes;
};

/// The usual call: the last query sees its whole sequence, and the scores and the rows need no special care.
/// It has a variant of its own, because memory idles while a kernel starts and ends.
inline bool is_plain_decoding(const AttentionProblem& problem) {
  const bool sees_all = !problem.is_packed() && !problem.q_lens && !problem.kv_starts &&
                        !problem.has_q_offset && problem.left < 0 && problem.right <= 0;
  return sees_all && !problem.score.caps && !problem.slopes && !problem.mask && !problem.sinks &&
         problem.head_size == problem.value_size && problem.q.has_aligned_runs(3, 4) &&
         problem.out.has_aligned_runs(3, 8);
}

/// Calls `body(Type<Tiles>{})`.
template <class T, class Body>
auto dispatch_decoding_tiles(const AttentionProblem& problem, Body body) {
  const int size = greater(problem.head_size, problem.value_size);
  const bool is_plain = is_plain_decoding(problem);
  if (problem.is_quantised()) {
    if (is_plain && size == 128) return body(Type<DecodingTiles<Float8, 128, false>>{});
    return size <= 128 ? body(Type<DecodingTiles<Float8, 128, true>>{})
                       : body(Type<DecodingTiles<Float8, 256, true>>{});
  }
  if (is_plain && size == 64) return body(Type<DecodingTiles<T, 64, false>>{});
  if (is_plain && size == 128) return body(Type<DecodingTiles<T, 128, false>>{});
  return dispatch_size<64, 128, 256>(
      size, [&](auto rounded) { return body(Type<DecodingTiles<T, decltype(rounded)::value, true>>{}); });
}

inline bool decoding_serves(const AttentionProblem& problem, const DecodingShape& shape) {
  const bool counts_in_32_bits = double(shape.sequences) * double(problem.k_length / 16 + 2) < 0x1p30;
  return shape.queries > 0 && tensor_cores_serve(problem) && counts_in_32_bits &&
         has_whole_accesses(problem.k, problem.head_size, 16) &&
         has_whole_accesses(problem.v, problem.value_size, 16);
}

inline constexpr int kPartsMergeThreads = 128;

struct DecodingPlan {
  DecodingShape shape;
  int ranges, step_bits;
  int64_t blocks;
  /// Whether the plain variant prefetches while the earlier kernels finish.
  bool rehearses;
  Divisor by_ranges, by_group, by_page_size;
  /// In the merge, a warp takes 2^part_bits parts at once, of one of a row's `slices`.
  int part_bits, slices, warps_per_sequence;
  bool has_many_parts;
  int64_t merge_blocks;
};

/// Of a range. One step would save less than its part costs to merge.
inline constexpr int kFewestSteps = 2;
/// With less to read, a rehearsal only delays a kernel that has nothing to wait for.
inline constexpr int kFewestStepsToRehearse = 8;
/// Of a row, in a lane of the merge.
inline constexpr int kFewPartsInFlight = 4, kManyPartsInFlight = 10;

template <class Tiles>
DecodingPlan plan_decoding(const AttentionProblem& problem, const DecodingShape& shape, const GpuFacts& gpu) {
  // Registers allow two blocks. `gpu` has counted the static shared memory of one.
  constexpr int kMostStaticBytes = 17 << 10;
  const int resident_blocks =
      2 * Tiles::kSharedBytes + kMostStaticBytes <= gpu.shared_bytes_per_block ? 2 : 1;
  const int range_warps = shape.teams * shape.team_warps;
  DecodingPlan plan{};
  plan.shape = shape;
  plan.step_bits = bits_for(Tiles::kKeys * shape.team_warps);
  const int64_t most_steps = shape.sequences * problem.k_length >> plan.step_bits;
  const int resident_ranges =
      lesser(gpu.multiprocessors * resident_blocks * kDecodingWarps / range_warps, shape.most_ranges);
  plan.ranges = int(greater<int64_t>(lesser<int64_t>(resident_ranges, most_steps / kFewestSteps), 1));
  plan.rehearses = most_steps >= kFewestStepsToRehearse * plan.ranges;
  plan.blocks = ceil_div<int64_t>(int64_t{plan.ranges} * range_warps, kDecodingWarps);
  plan.by_ranges = Divisor(plan.ranges);
  plan.by_group = Divisor(shape.group);
  plan.by_page_size = Divisor(problem.pages ? problem.pages.page_size : problem.k_length);

  const int usual_parts = lesser(ceil_div(plan.ranges, shape.sequences) + 1, plan.ranges);
  plan.has_many_parts = usual_parts > kFewPartsInFlight;
  plan.part_bits = bits_for(lesser(ceil_div(usual_parts, kManyPartsInFlight), 16));
  plan.slices = ceil_div(shape.value_size, 128 >> plan.part_bits);
  // At most one sequence a range is split, so of many sequences most need no warp at all. With many queries,
  // the latency of each item adds up unless there are more warps than fit at once.
  const int64_t items = shape.part_rows * plan.slices, warps_to_fill = int64_t{gpu.multiprocessors} * 16;
  plan.warps_per_sequence =
      int(lesser(items, ceil_div<int64_t>(warps_to_fill * (items >= 256 ? 4 : 1), shape.sequences)));
  plan.merge_blocks =
      ceil_div<int64_t>(int64_t{shape.sequences} * plan.warps_per_sequence, kPartsMergeThreads / 32);
  return plan;
}

}  // namespace surekern::detail
