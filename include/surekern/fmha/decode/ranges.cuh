// Cutting the sequences' keys into equal ranges, by their real lengths. Every block works it out for itself.
//
// Memory idles meanwhile, so this counts in 32 bits.
#pragma once

#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/decode/tuning.h"

namespace surekern::detail::fmha {

struct DecodingParams {
  AttentionProblem problem;
  DecodingPlan plan;
  /// In the scratch, which there is only with several ranges.
  SplitSequence* splits;
  float2* part_totals;
  float* part_values;
};

/// Past L1, so that what is read before the earlier kernels have finished cannot linger there.
template <int kRank>
SUREKERN_DEVICE int64_t load_index(const Strided<kRank>& array, int64_t offset) {
  if (array.dtype == DType::int32) return __ldcg(array.template at<const int32_t>() + offset);
  return __ldcg(array.template at<const long long>() + offset);
}

/// A sequence, in steps of a tile for each warp of a team.
template <class Tiles>
struct SteppedSequence {
  Sequence sequence;
  int first_key;
  /// At least 1, for its results. 0 if another kernel takes it.
  int steps;

  SUREKERN_DEVICE SteppedSequence(const DecodingParams& params, int number, int length)
      : sequence(Tiles::kOptions ? params.problem.sequence(number) : whole(params.problem, number, length)) {
    const int begin = int(sequence.keys.begin), end = int(sequence.keys.end);
    first_key = begin & -Tiles::kKeys;
    steps =
        end <= begin || int(sequence.queries) == 0 ? 1 : ((end - first_key - 1) >> params.plan.step_bits) + 1;
    if (Tiles::kOptions && (int(sequence.rows) <= 0 || int(sequence.rows) > params.plan.shape.queries))
      steps = 0;
  }

  /// What the constructor takes: -1 if it is out of range.
  static SUREKERN_DEVICE int length_of(const DecodingParams& params, int number) {
    const AttentionProblem& problem = params.problem;
    if (Tiles::kOptions || !problem.kv_lens) return int(problem.k_length);
    const int64_t length = load_index(problem.kv_lens, problem.kv_lens.offset(number));
    return uint64_t(length) <= uint64_t(problem.k_length) ? int(length) : -1;
  }

 private:
  static SUREKERN_DEVICE Sequence whole(const AttentionProblem& problem, int number, int length) {
    const int rows = int(problem.q_length), queries = length < 0 || (length == 0 && problem.pages) ? 0 : rows;
    return {number,
            0,
            rows,
            queries,
            0,
            {0, greater(length, 0)},
            {-rows, problem.right == 0 ? length - rows + 1 : length},
            length - rows,
            length >= 0,
            number};
  }
};

/// Steps [begin, end) of all the sequences end to end. Sequence `number` starts at step `start`, which is not
/// after `begin`.
struct Range {
  int begin, end, start;
  int number, length;
};

/// A thread sums the steps of a run of sequences.
struct StepSums {
  int4 of_warps;
  /// The steps of the warp's earlier runs, and the length of this run's first sequence.
  int2 runs[kDecodingThreads];
};

/// By the whole block, each warp for its own range. `shared` is free again on return. With `tells_merge`, the
/// last block, whose range is the shortest, also writes down which sequences are split.
template <class Tiles>
SUREKERN_DEVICE Range find_range(const DecodingParams& params, int range, bool tells_merge,
                                 StepSums& shared) {
  using Stepped = SteppedSequence<Tiles>;
  int2* const runs = shared.runs;
  const int sequences = params.plan.shape.sequences, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int run = ceil_div(sequences, kDecodingThreads), first = threadIdx.x * run,
            end = lesser(first + run, sequences);
  int steps = 0, first_length = 0;
#pragma unroll 1
  for (int number = end - 1; number >= first; --number) {
    first_length = Stepped::length_of(params, number);
    steps += Stepped(params, number, first_length).steps;
  }
  const int in_warp = warp_inclusive_sum(steps, lane);
  runs[threadIdx.x] = {in_warp - steps, first_length};
  if (lane == 31) (&shared.of_warps.x)[warp] = in_warp;
  __syncthreads();  // every run's and every warp's sum is written
  static_assert(kDecodingWarps == 4);
  const int4 sums = shared.of_warps;
  const int before[] = {0, sums.x, sums.x + sums.y, sums.x + sums.y + sums.z}, total = before[3] + sums.w;
  const unsigned length =
      greater<unsigned>(params.plan.by_ranges.quotient(total + params.plan.ranges - 1), kFewestSteps);

  const int begin = int(lesser<unsigned>(range * length, total));
  const int own_warp = (before[1] <= begin) + (before[2] <= begin) + (before[3] <= begin);
  const int base = before[3] <= begin   ? before[3]
                   : before[2] <= begin ? before[2]
                   : before[1] <= begin ? before[1]
                                        : 0;
  const int own_run =
      32 * own_warp + __popc(__ballot_sync(kWholeWarp, base + runs[32 * own_warp + lane].x <= begin)) - 1;
  const int2 found = runs[own_run];
  __syncthreads();  // and read

  if (tells_merge && blockIdx.x == gridDim.x - 1 && params.splits) {
    unsigned start = in_warp - steps +
                     (warp == 0   ? 0
                      : warp == 1 ? before[1]
                      : warp == 2 ? before[2]
                                  : before[3]);
#pragma unroll 1
    for (int number = first; number < end; ++number) {
      const Stepped stepped(params, number,
                            number == first ? first_length : Stepped::length_of(params, number));
      const Sequence& sequence = stepped.sequence;
      const int first_range = start / length;
      start += stepped.steps;
      const int parts = stepped.steps > 1 ? int((start - 1) / length) - first_range + 1 : 1;
      params.splits[number] = {first_range,         parts,
                               int(sequence.index), int(sequence.first_row),
                               int(sequence.rows),  int(sequence.queries)};
    }
    __syncwarp();
  }
  return {begin, lesser(begin + int(length), total), base + found.x, own_run * run, found.y};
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
template <class Tiles>
SUREKERN_DEVICE bool take_piece(const DecodingParams& params, Range range, bool knows_length, int number,
                                Piece& piece) {
  using Stepped = SteppedSequence<Tiles>;
  for (; range.begin < range.end && range.number < params.plan.shape.sequences;
       ++range.number, knows_length = false) {
    const Stepped stepped(params, range.number,
                          knows_length ? range.length : Stepped::length_of(params, range.number));
    const int skipped = range.begin - range.start;
    range.start += stepped.steps;
    if (range.start <= range.begin) continue;
    const int steps = lesser(range.start, range.end) - range.begin;
    __syncwarp();  // every lane has done with the last piece
    if (threadIdx.x % 32 == 0) {
      piece = {stepped.sequence,
               stepped.first_key + (skipped << params.plan.step_bits),
               steps,
               steps == stepped.steps ? -1 : 2 * number + (skipped == 0),
               {range.begin + steps, range.end, range.start, range.number + 1, 0}};
    }
    __syncwarp();  // and sees this one
    return true;
  }
  return false;
}

}  // namespace surekern::detail::fmha
