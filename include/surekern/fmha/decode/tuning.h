// How decoding is laid out on a GPU.
#pragma once

#include "surekern/fmha/tuning.h"

namespace surekern::detail {
inline int knob(const char* name, int usual) { const char* v = std::getenv(name); return v ? std::atoi(v) : usual; }  // KNOB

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
  const bool counts_in_32_bits = double(shape.sequences) * double(problem.k_length / 16 + 2) < 0x1p30;
  return shape.queries > 0 && tensor_cores_serve(problem) && counts_in_32_bits && has_whole_chunks(problem.k, problem.head_size) &&
         has_whole_chunks(problem.v, problem.value_size);
}

inline constexpr int kPartsMergeThreads = 128;

struct DecodingPlan {
  DecodingShape shape;
  int ranges, step_bits;
  int64_t blocks;
  /// The last query sees every key up to the sequence's length, and nothing else describes the sequence.
  bool sees_whole_sequences;
  /// In the merge, a warp takes 2^part_bits parts at once, of one of a row's `slices`.
  int part_bits, slices, warps_per_sequence;
  bool has_many_parts;
  int64_t merge_blocks;
  int prefetched;  // KNOB
};

/// Of a row, in a lane of the merge.
inline constexpr int kFewPartsInFlight = 4, kManyPartsInFlight = 9;

template <class Tiles>
DecodingPlan plan_decoding(const AttentionProblem& problem, const DecodingShape& shape, const GpuFacts& gpu) {
  // Registers allow two blocks. `gpu` has counted the static shared memory of one.
  constexpr int kMostStaticBytes = 14 << 10;
  const int resident_blocks = 2 * Tiles::kSharedBytes + kMostStaticBytes <= gpu.shared_bytes_per_block ? 2 : 1;
  const int range_warps = shape.teams * shape.team_warps;
  DecodingPlan plan{};
  plan.shape = shape;
  plan.ranges = greater(lesser(gpu.multiprocessors * resident_blocks * kDecodingWarps / range_warps, shape.most_ranges), 1);
  plan.ranges = lesser(plan.ranges, knob("RANGES", 9999));  // KNOB
  plan.prefetched = knob("PRE", 2);  // KNOB
  plan.step_bits = bits_for(Tiles::kKeys * shape.team_warps);
  plan.blocks = ceil_div<int64_t>(int64_t{plan.ranges} * range_warps, kDecodingWarps);
  plan.sees_whole_sequences = !problem.is_packed() && !problem.q_lens && !problem.kv_starts && !problem.has_q_offset && problem.left < 0 && problem.right <= 0;

  const int usual_parts = ceil_div(plan.ranges, shape.sequences);
  plan.part_bits = bits_for(lesser(ceil_div(usual_parts, kFewPartsInFlight), 16));
  // With several sequences, one of them may still be long.
  plan.has_many_parts = plan.ranges > kFewPartsInFlight << plan.part_bits && knob("MANY", 1);
  plan.slices = ceil_div(shape.value_size, 128 >> plan.part_bits);
  // At most one sequence a range is split, so of many sequences most need no warp at all.
  const int64_t warps_to_fill = int64_t{gpu.multiprocessors} * knob("MW", 16);
  plan.warps_per_sequence = int(lesser(shape.part_rows * plan.slices, ceil_div<int64_t>(warps_to_fill, shape.sequences)));
  plan.merge_blocks = ceil_div<int64_t>(int64_t{shape.sequences} * plan.warps_per_sequence, kPartsMergeThreads / 32);
  return plan;
}

}  // namespace surekern::detail
