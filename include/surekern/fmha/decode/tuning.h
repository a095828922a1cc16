// How decoding is laid out on a GPU.
#pragma once

#include "surekern/core/divisor.h"
#include "surekern/fmha/items.h"

namespace surekern::detail::fmha {

/// The usual call has a variant of its own, because memory idles while a kernel starts and ends.
inline constexpr Features kServedByPlainDecoding =
    kCacheFeatures | Features{Feature::causal, Feature::kv_lens, Feature::extreme_scale};
inline constexpr Features kServedByDecoding = kRowFeatures | kScoreFeatures | kCacheFeatures;

/// A warp's tiles of K and V. Three of 8 KiB let eight warps share an H100's multiprocessor, and keep far
/// more in flight than its share of the bandwidth needs, so that others make up for one that changes
/// sequence. With heads up to 128, a block is exactly the 99 KiB of the smallest GPUs. The variants with
/// `kOneStage` are for those too.
template <class StoredType, int kSize, bool kWithOptions, bool kOneStage = false>
struct DecodingTiles {
  static constexpr bool kOptions = kWithOptions;
  static constexpr Features kServes = kOptions ? kServedByDecoding : kServedByPlainDecoding;
  using Stored = StoredType;
  static constexpr int kHeadSize = kSize;
  static constexpr int kRowBytes = kSize * sizeof(Stored);
  static constexpr int kKeys = kRowBytes <= 128 ? 32 : 16;
  static constexpr int kStages = kOneStage ? 1 : kRowBytes <= 256 ? 3 : 2;
  static constexpr int kStageBytes = kDecodingWarps * kStages * 2 * kKeys * kRowBytes;

  /// The tiles whose table entries are on their way.
  static constexpr int kEntriesAhead = greater(kStages - 1, 1);
  /// Of 16 columns of the queries. Beside the outputs of the widest heads, registers cannot hold them all,
  /// and the rest are shelved in shared memory.
  static constexpr int kHeldSteps = lesser(kSize / 16, 11), kShelvedSteps = kSize / 16 - kHeldSteps;
  /// With the static arrays: the entries, the shelf, and under 1 KiB of `Piece`s.
  static constexpr int kSharedBytes =
      kStageBytes + kDecodingThreads * (8 * kEntriesAhead + 16 * kShelvedSteps) + 1024;
};

inline bool is_plain_decoding(const AttentionProblem& problem) {
  return kServedByPlainDecoding.covers(features_of(problem)) && problem.head_size == problem.value_size &&
         problem.q.has_aligned_runs(3, 4) && problem.out.has_aligned_runs(3, 8);
}

/// On a multiprocessor. Registers allow two. CUDA keeps 1 KiB for each, of which `gpu` has left out one.
template <class Tiles>
int resident_decoding_blocks(const GpuFacts& gpu) {
  return lesser((gpu.shared_bytes_per_block + 1024) / (Tiles::kSharedBytes + 1024), 2);
}

/// Calls `body(Type<Tiles>{})`.
template <class T, class Body>
auto dispatch_decoding_tiles(const AttentionProblem& problem, const DecodingShape& shape, const GpuFacts& gpu,
                             Body body) {
  const int size = greater(problem.head_size, problem.value_size);
  // Four warps' products on each tile need a second block more than they need stages, given enough work.
  const double tiles = double(shape.sequences) * double(problem.k_length / 16) * shape.teams;
  const bool needs_warps = shape.team_warps == kDecodingWarps && tiles > 16.0 * gpu.multiprocessors;
  const auto with_size = [&](auto stored, auto rounded) {
    using Stored = typename decltype(stored)::type;
    constexpr int kSize = decltype(rounded)::value;
    using Usual = DecodingTiles<Stored, kSize, true>;
    using Small = DecodingTiles<Stored, kSize, true, true>;
    const int blocks = resident_decoding_blocks<Usual>(gpu);
    if (blocks == 0 || (needs_warps && blocks < resident_decoding_blocks<Small>(gpu)))
      return body(Type<Small>{});
    if constexpr (kSize <= 128) {
      if (size == kSize && is_plain_decoding(problem))
        return body(Type<DecodingTiles<Stored, kSize, false>>{});
    }
    return body(Type<Usual>{});
  };
  if (problem.is_quantised())
    return dispatch_size<128, 256>(size, [&](auto rounded) { return with_size(Type<Float8>{}, rounded); });
  return dispatch_size<64, 128, 256>(size, [&](auto rounded) { return with_size(Type<T>{}, rounded); });
}

inline bool decoding_serves(const AttentionProblem& problem, const DecodingShape& shape,
                            const GpuFacts& gpu) {
  if (shape.queries == 0 || !kServedByDecoding.covers(features_of(problem))) return false;
  const bool counts_in_32_bits = double(shape.sequences) * double(problem.k_length / 16 + 2) < 0x1p30;
  const auto fits = [&](auto tiles) {
    return decltype(tiles)::type::kSharedBytes <= gpu.shared_bytes_per_block;
  };
  return tensor_cores_serve(problem) && counts_in_32_bits &&
         has_whole_accesses(problem.k, problem.head_size, 16) &&
         has_whole_accesses(problem.v, problem.value_size, 16) &&
         dispatch_decoding_tiles<Float16>(problem, shape, gpu, fits);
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
  const int resident_blocks = resident_decoding_blocks<Tiles>(gpu);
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

}  // namespace surekern::detail::fmha
