// Split-KV: how decoding divides its work, as far as shapes decide it, and the scratch memory that this
// takes.
//
// A row is one query of one head. The rows that share a KV head go to a team of warps, 16 to each. All the
// sequences' keys, end to end, are cut into equal ranges, and each range has a team for every KV head. A
// sequence that lies in several ranges leaves a part in each, which a second kernel merges.
#pragma once

#include "surekern/fmha/problem.h"

namespace surekern::detail::fmha {

inline constexpr int kMostDecodingQueries = 16;
inline constexpr int kDecodingWarps = 4, kDecodingThreads = 32 * kDecodingWarps;
/// Enough for every multiprocessor of today's GPUs. The scratch is sized for it, because it must not depend
/// on the device.
inline constexpr int kMostDecodingWarps = 1280;

/// What the merge needs to know of a sequence.
struct alignas(16) SplitSequence {
  int first_range, parts;
  int index, first_row, rows, queries;
};

struct DecodingShape {
  /// The sequences with at most this many rows of q are decoded. 0 if none is.
  int queries = 0;
  int sequences, group, rows;
  /// The warps in a team, and the teams in a range.
  int team_warps, teams_per_head, teams;
  int most_ranges;
  /// A range has two parts: of the sequence that it ends or continues, and of the one that it leaves open.
  int64_t part_rows;
  int value_size;

  DecodingShape() = default;
  explicit DecodingShape(const AttentionProblem& problem) {
    constexpr int64_t kLargest = 1 << 24;
    if (problem.kv_heads < 1 || problem.heads < problem.kv_heads ||
        greater(problem.heads, problem.sequence_count()) >= kLargest)
      return;
    group = int(problem.heads / problem.kv_heads);
    queries = most_queries(problem);
    sequences = int(problem.sequence_count());
    rows = queries * group;
    if (rows == 0) return;
    team_warps = 1 << bits_for(lesser(ceil_div(rows, 16), kDecodingWarps));
    teams_per_head = ceil_div(rows, 16 * team_warps);
    teams = int(problem.kv_heads) * teams_per_head;
    const int64_t most_steps = sequences * (lesser(problem.k_length, kLargest) / (16 * team_warps) + 1);
    most_ranges =
        int(greater<int64_t>(lesser<int64_t>(kMostDecodingWarps / (teams * team_warps), most_steps), 1));
    part_rows = problem.kv_heads * rows;
    value_size = round_up(problem.value_size, 4);
  }

  // The scratch: a `SplitSequence` for each, then for each row of each part its reference and sum, then its
  // values.
  size_t totals_offset() const { return sizeof(SplitSequence) * size_t(sequences); }
  size_t values_offset() const {
    return totals_offset() + 2 * most_ranges * size_t(part_rows) * 2 * sizeof(float);
  }
  size_t bytes() const {
    return queries == 0 || most_ranges == 1
               ? 0
               : values_offset() + 2 * most_ranges * size_t(part_rows) * value_size * sizeof(float);
  }

 private:
  int most_queries(const AttentionProblem& problem) const {
    // A short dense cache is not worth splitting.
    constexpr int kFewestDenseKeys = 128;
    if (problem.batch_invariant || !problem.is_narrow_in_16_bits()) return 0;
    if (!problem.pages && (problem.is_packed() || problem.k_length < kFewestDenseKeys)) return 0;
    const int usual = problem.usual_queries <= kMostDecodingQueries ? int(problem.usual_queries) : 0;
    // In a mixed batch, as many as fill one warp cost no more than one.
    return problem.is_packed()
               ? int(lesser<int64_t>(greater(usual, greater(16 / group, 1)), problem.q_length))
               : usual;
  }
};

}  // namespace surekern::detail::fmha
