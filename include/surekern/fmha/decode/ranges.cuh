// Cutting the sequences' keys into equal ranges, by their real lengths. Every block works it out for itself.
#pragma once

#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/decode/tuning.h"

namespace surekern::detail {

inline constexpr int kDecodingThreads = 32 * kDecodingWarps;

struct DecodingParams {
  AttentionProblem problem;
  DecodingPlan plan;
  /// In the scratch, which there is only with several ranges.
  SplitSequence* splits;
  float2* part_totals;
  float* part_values;
};

/// A sequence, in steps of a tile for each warp of a team.
struct SteppedSequence {
  Sequence sequence;
  int first_key;
  /// At least 1, for its results. 0 if another kernel takes it.
  int steps;

  SUREKERN_DEVICE SteppedSequence(const DecodingParams& params, int number, int tile_keys) : sequence(params.problem.sequence(number)) {
    const int step_bits = __ffs(tile_keys * params.plan.shape.team_warps) - 1;
    first_key = int(sequence.keys.begin) & -tile_keys;
    steps = sequence.keys.empty() || sequence.queries == 0 ? 1 : ((int(sequence.keys.end) - first_key - 1) >> step_bits) + 1;
    if (sequence.rows <= 0 || sequence.rows > params.plan.shape.queries) steps = 0;
  }
};

/// Steps [begin, end) of all the sequences end to end. Sequence `number` starts at step `start`, which is not
/// after `begin`.
struct Range {
  int64_t begin, end, start;
  int number;
};

/// By the whole block, each warp for its own range. One block also tells the merge which sequences are split.
SUREKERN_DEVICE Range find_range(const DecodingParams& params, int range, int tile_keys) {
  __shared__ int64_t starts[kDecodingThreads], of_warps[kDecodingWarps];
  const int sequences = params.plan.shape.sequences, lane = threadIdx.x % 32;
  const int run = ceil_div(sequences, kDecodingThreads), first = threadIdx.x * run, end = lesser(first + run, sequences);
  int64_t steps = 0;
#pragma unroll 1
  for (int number = first; number < end; ++number) steps += SteppedSequence(params, number, tile_keys).steps;
  int64_t start = warp_inclusive_sum(steps, lane), total = 0;
  if (lane == 31) of_warps[threadIdx.x / 32] = start;
  __syncthreads();  // every warp's sum is written
  start -= steps;
#pragma unroll
  for (int warp = 0; warp < kDecodingWarps; ++warp) {
    if (warp < threadIdx.x / 32) start += of_warps[warp];
    total += of_warps[warp];
  }
  starts[threadIdx.x] = start;
  __syncthreads();  // and every run's start

  const int64_t length = greater<int64_t>(divide(total + params.plan.ranges - 1, params.plan.ranges).quotient, 1);
  // The last block's range is the shortest, so it has the time.
  if (blockIdx.x == gridDim.x - 1 && params.plan.ranges > 1) {
#pragma unroll 1
    for (int number = first; number < end; ++number) {
      const SteppedSequence stepped(params, number, tile_keys);
      const Sequence& sequence = stepped.sequence;
      const int first_range = int(divide(start, length).quotient);
      start += stepped.steps;
      const int parts = stepped.steps > 1 ? int(divide(start - 1, length).quotient) - first_range + 1 : 1;
      params.splits[number] = {first_range, parts, int(sequence.index), int(sequence.first_row), int(sequence.rows), int(sequence.queries)};
    }
    __syncwarp();
  }

  const int64_t begin = lesser(range * length, total);
  int runs_before = -1;
#pragma unroll
  for (int warp = 0; warp < kDecodingWarps; ++warp) runs_before += __popc(__ballot_sync(kWholeWarp, starts[32 * warp + lane] <= begin));
  return {begin, lesser(begin + length, total), starts[runs_before], runs_before * run};
}

/// The steps of one sequence that lie in a range. In shared memory, to spare the registers.
struct Piece {
  Sequence sequence;
  int first_key, steps;
  /// Where its results go in the scratch, or -1 if it is the whole sequence.
  int part;
  Range rest;
};

/// By a whole warp, for the first piece of what is left of range `number`. False if nothing is.
SUREKERN_DEVICE bool take_piece(const DecodingParams& params, Range range, int number, int tile_keys, Piece& piece) {
  for (; range.begin < range.end; ++range.number) {
    const SteppedSequence stepped(params, range.number, tile_keys);
    const int skipped = int(range.begin - range.start);
    range.start += stepped.steps;
    if (range.start <= range.begin) continue;
    const int steps = int(lesser(range.start, range.end) - range.begin);
    __syncwarp();  // every lane has done with the last piece
    if (threadIdx.x % 32 == 0) {
      piece = {stepped.sequence, stepped.first_key + skipped * params.plan.shape.team_warps * tile_keys, steps,
               steps == stepped.steps ? -1 : 2 * number + (skipped == 0), {range.begin + steps, range.end, range.start, range.number + 1}};
    }
    __syncwarp();  // and sees this one
    return true;
  }
  return false;
}

}  // namespace surekern::detail
