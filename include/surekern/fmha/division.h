// One rule for filling the GPU with tiles of queries, whatever their number.
//
// Head packing: where a sequence has few queries, a tile's rows are those of all the heads that share a KV
// head. Split-KV: where tiles are few, each is cut along the keys into parts, which a second kernel merges.
//
// An item is a tile, or a part of one. Its keys are taken in runs, each with a softmax of its own. Runs are
// folded into groups, and groups into the result, last keys first. Both count from the sequence's first key.
// An invariant call's parts are single runs or single groups, so the merge repeats the folds of a whole tile:
//
//   keys    0 ........................ 32768 .......... 48000
//   runs    [ ][ ][ ][ ][ ][ ][ ][ ]  [ ][ ][ ][ ]
//   groups  [                      ]  [          ]
#pragma once

#include "surekern/fmha/problem.h"

namespace surekern::detail::fmha {

inline constexpr int kInvariantRunKeys = 4096;
inline constexpr int kGroupBits = 3;
/// Fewer are not worth a plan.
inline constexpr int kFewestKeysToDivide = 512;

/// What the rule needs to know of a kernel's variant and its GPU.
struct Tiling {
  int rows, keys;
  /// The heads that a tile can pack: all that share a KV head, or 1.
  int group;
  /// A run has 2^run_bits tiles of keys.
  int run_bits;
  /// The blocks that run at once.
  int workers;
  /// Packed sequences with at most this many rows have their results already.
  int decoded_rows;
  /// What the scratch holds. A row is one query of one head, in one part.
  int most_part_rows;
  /// That splitting may add, so that the host can bound a grid.
  int most_added_items;
  bool is_invariant;
};

/// Times are in steps: one tile of queries on one tile of keys. An item takes one more to begin and end.
inline constexpr float kItemSteps = 1, kPackingSteps = 1, kPartSteps = 1, kMergeSteps = 2, kPlanSteps = 4;

/// Packed rows are copied without TMA, by a variant that takes about a tenth longer.
SUREKERN_HOST_DEVICE bool packing_pays(int64_t queries, int64_t key_tiles, int tile_rows, int group) {
  if (queries > 4 * tile_rows || queries * group >= 1 << 24) return false;
  const float packed = ceil_div(int(queries) * group, tile_rows),
              apart = group * ceil_div(int(queries), tile_rows);
  return packed * (1.1f * key_tiles + kItemSteps + kPackingSteps) < apart * (key_tiles + kItemSteps);
}

/// A sequence's tiles.
struct SequenceWork {
  /// The heads in a tile, and the tiles that such a set of heads has, padding included.
  int pack = 1, row_tiles = 0;
  /// Of all the heads: the tiles, those that have queries, and the queries' rows.
  float all_tiles = 0, busy_tiles = 0, rows = 0;
  /// The tiles of keys that any query sees; the most that one tile of queries does, and their mean.
  Interval<int> key_tiles{};
  int longest = 0;
  float mean = 0;

  SequenceWork() = default;

  SUREKERN_HOST_DEVICE SequenceWork(const Sequence& sequence, int heads, const Tiling& tiling) {
    if (sequence.rows <= tiling.decoded_rows) return;
    const int queries = int(sequence.queries), keys = tiling.keys;
    key_tiles = sequence.key_tiles(0, queries, keys);
    const auto count = [](Interval<int> tiles) { return tiles.end - tiles.begin; };
    const int first = count(sequence.key_tiles(0, tiling.rows, keys)),
              last = count(sequence.key_tiles(greater(queries - tiling.rows, 0), tiling.rows, keys));
    longest = greater(first, last);
    mean = 0.5f * float(first + last);
    if (packing_pays(sequence.rows, longest, tiling.rows, tiling.group)) pack = tiling.group;
    row_tiles = ceil_div(int(sequence.rows) * pack, tiling.rows);
    all_tiles = float(row_tiles) * float(heads / pack);
    busy_tiles = float(ceil_div(queries * pack, tiling.rows)) * float(heads / pack);
    rows = float(queries) * float(heads);
  }

  /// In an invariant call, a part has 2^part_bits tiles of keys.
  SUREKERN_HOST_DEVICE int part_bits(int limit, const Tiling& tiling) const {
    return tiling.run_bits + (limit >> tiling.run_bits >> kGroupBits ? kGroupBits : 0);
  }

  /// Of each tile, if a part should have at most `limit` tiles of keys.
  SUREKERN_HOST_DEVICE int parts(int limit, const Tiling& tiling) const {
    if (longest <= limit) return 1;
    if (!tiling.is_invariant) return ceil_div(unsigned(longest), unsigned(limit));
    const int bits = part_bits(limit, tiling);
    return ((key_tiles.end - 1) >> bits) - (key_tiles.begin >> bits) + 1;
  }
};

/// How long a call would take with one limit on its parts.
struct Estimate {
  /// Over all items: their steps, the squares of those, and the most.
  float steps = 0, squares = 0, longest = 0;
  float part_rows = 0, added_items = 0;

  SUREKERN_HOST_DEVICE void add(const SequenceWork& work, int limit, const Tiling& tiling) {
    const float parts = float(work.parts(limit, tiling)), share = 1 / parts;
    const float beside = kItemSteps + (parts > 1 ? kPartSteps : 0), each = work.mean * share + beside;
    const float all = work.busy_tiles * parts * each;
    add({all, all * each, float(work.longest) * share + beside, parts > 1 ? parts * work.rows : 0,
         (parts - 1) * work.all_tiles});
  }

  SUREKERN_HOST_DEVICE void add(const Estimate& other) {
    *this = {steps + other.steps, squares + other.squares, greater(longest, other.longest),
             part_rows + other.part_rows, added_items + other.added_items};
  }

  /// Items of one length run in waves, and the last takes as long as a full one. Unequal ones mostly even
  /// out.
  SUREKERN_HOST_DEVICE float time(const Tiling& tiling) const {
    if (steps == 0) return 0;
    if (part_rows > float(tiling.most_part_rows) || added_items > float(tiling.most_added_items))
      return kInfinity;
    const float usual = squares / steps, even = steps / float(tiling.workers), waves = even / usual;
    const float idle = (ceilf(waves - 0.001f) - waves) * usual * (usual > 0.8f * longest ? 1 : 0.3f);
    return greater(even + idle, longest) + (part_rows > 0 ? kMergeSteps : 0);
  }
};

inline constexpr int kCandidates = 32;

/// The limits that are tried. Number 0 splits nothing, the next few cut the longest tile in two, three and so
/// on, and the rest make from half a wave to four. `steps` is the whole call's.
SUREKERN_HOST_DEVICE int candidate_limit(int number, int longest, float steps, const Tiling& tiling) {
  constexpr int kByCount = 17;
  const float waves = 0.25f * float(number - kByCount + 2);
  const float parts = number < kByCount
                          ? float(number + 1)
                          : float(longest) * float(tiling.workers) * waves / greater(steps, 1.0f);
  return greater(ceil_div(longest, int(greater(lesser(parts + 0.001f, 0x1p20f), 1.0f))), 1);
}

/// A sequence's items. Each `first_` member sums over the sequences before, so one more plan has the totals.
struct alignas(16) SequencePlan {
  int first_item, first_part_row;
  /// The merge writes every row of a split sequence, padding included.
  int first_merged_row;
  int parts, pack, row_tiles;
  /// In an invariant call, part p has the tiles of keys whose number >> part_bits is `last_part - p`.
  int part_bits, last_part;

  /// The share of a tile's keys that a part has. Part 0 has the last.
  SUREKERN_HOST_DEVICE Interval<int> share_of(Interval<int> key_tiles, int part, bool is_invariant) const {
    if (parts == 1) return key_tiles;
    if (is_invariant)
      return key_tiles.within({(last_part - part) << part_bits, (last_part - part + 1) << part_bits});
    const unsigned count = key_tiles.end - key_tiles.begin, each = count / parts, longer = count % parts;
    const int end = key_tiles.end - int(each * part + lesser<unsigned>(part, longer));
    return {end - int(each + (unsigned(part) < longer)), end};
  }
};

/// With each `first_` member as the sequence's own count.
SUREKERN_HOST_DEVICE SequencePlan plan_sequence(const SequenceWork& work, const Sequence& sequence, int heads,
                                                int limit, const Tiling& tiling) {
  const int parts = work.parts(limit, tiling), bits = work.part_bits(limit, tiling);
  const bool is_split = parts > 1;
  return {heads / work.pack * work.row_tiles * parts,
          is_split ? parts * int(sequence.queries) * heads : 0,
          is_split ? int(sequence.rows) * heads : 0,
          parts,
          work.pack,
          work.row_tiles,
          bits,
          (work.key_tiles.end - 1) >> bits};
}

/// The longest sequence that the host must expect.
inline Sequence expected_sequence(const AttentionProblem& problem) {
  const bool holds_all = problem.may_be_longer && problem.attends_to_itself;
  const int64_t queries = holds_all ? problem.q_length : problem.usual_queries;
  return problem.whole_sequence(
      queries, problem.attends_to_itself ? lesser(queries, problem.k_length) : problem.k_length);
}

/// Whether a variant that can pack heads should take the call for that alone.
inline bool wants_packing(const AttentionProblem& problem, int tile_rows, int tile_keys) {
  const int64_t keys = problem.usual_keys();
  return keys >= kFewestKeysToDivide && packing_pays(problem.usual_queries, keys / tile_keys, tile_rows,
                                                     int(problem.heads / problem.kv_heads));
}

/// Whether splitting may repay a plan and a merge. Where lengths differ, one sequence may have all the keys.
inline bool may_split(const AttentionProblem& problem, const Tiling& tiling) {
  if (tiling.most_part_rows == 0) return false;
  if (problem.pages && problem.is_packed()) return true;
  SequenceWork work(expected_sequence(problem), int(problem.heads), tiling);
  if (!problem.has_lengths) {
    for (float* count : {&work.all_tiles, &work.busy_tiles, &work.rows}) *count *= float(problem.batch);
  }
  const auto time_of = [&](int candidate) {
    Estimate estimate;
    estimate.add(work, candidate_limit(candidate, work.longest, work.busy_tiles * work.mean, tiling), tiling);
    return estimate.time(tiling);
  };
  const float whole = time_of(0);
  for (int candidate = 1; candidate < kCandidates; ++candidate) {
    if (time_of(candidate) * (problem.has_lengths && problem.sequence_count() > 2 ? 1.25f : 1) + kPlanSteps <
        whole)
      return true;
  }
  return false;
}

}  // namespace surekern::detail::fmha
