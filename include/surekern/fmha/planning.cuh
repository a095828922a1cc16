// division.h on the device, by the real lengths: one block makes each sequence's plan, and warps look them
// up.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/division.h"

namespace surekern::detail::fmha {

/// By a whole block.
template <int kThreads>
class Planner {
 public:
  SUREKERN_DEVICE Planner(const AttentionProblem& problem, const Tiling& tiling)
      : problem_(problem), tiling_(tiling), sequences_(int(problem.sequence_count())) {}

  SUREKERN_DEVICE void write(SequencePlan* plans) {
    load_batch(0);
    const int limit = tiling_.most_part_rows > 0 ? best_limit() : INT32_MAX;
    __shared__ int3 of_warps[kWarps];
    int3 before{};
    for_each_batch([&](int first) {
      const SequencePlan own =
          plan_sequence(works()[threadIdx.x], sequence_, int(problem_.heads), limit, tiling_);
      int3 sums{warp_inclusive_sum(own.first_item, lane()), warp_inclusive_sum(own.first_part_row, lane()),
                warp_inclusive_sum(own.first_merged_row, lane())};
      if (lane() == 31) of_warps[warp()] = sums;
      sums = plus(sums, before);
      __syncthreads();  // every warp's sums are written
#pragma unroll
      for (int other = 0; other < kWarps; ++other) {
        if (other < warp()) sums = plus(sums, of_warps[other]);
        before = plus(before, of_warps[other]);
      }
      if (first + int(threadIdx.x) >= sequences_) return;
      SequencePlan plan = own;
      plan.first_item = sums.x - own.first_item;
      plan.first_part_row = sums.y - own.first_part_row;
      plan.first_merged_row = sums.z - own.first_merged_row;
      plans[first + threadIdx.x] = plan;
    });
    // Sequences may then overlap, without limit to their items. A later kernel spoils all the results.
    if (has_bad_offsets_) before = {};
    if (threadIdx.x == 0) plans[sequences_] = {before.x, before.y, before.z};
  }

 private:
  static constexpr int kWarps = kThreads / 32;
  static_assert(kCandidates == 32);

  struct Words {
    float of_estimate[sizeof(Estimate) / sizeof(float)];
  };

  static SUREKERN_DEVICE int lane() { return threadIdx.x % 32; }
  static SUREKERN_DEVICE int warp() { return threadIdx.x / 32; }
  static SUREKERN_DEVICE int3 plus(int3 a, int3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }

  static SUREKERN_DEVICE SequenceWork* works() {
    alignas(SequenceWork) __shared__ unsigned char memory[kThreads * sizeof(SequenceWork)];
    return reinterpret_cast<SequenceWork*>(memory);
  }

  /// A sequence for each thread.
  SUREKERN_DEVICE void load_batch(int first) {
    const int number = first + threadIdx.x;
    sequence_ = number < sequences_ ? problem_.sequence(number) : Sequence{};
    works()[threadIdx.x] = SequenceWork(sequence_, int(problem_.heads), tiling_);
    has_bad_offsets_ |= __syncthreads_or(sequence_.rows < 0);  // and the batch is written
  }

  template <class Body>
  SUREKERN_DEVICE void for_each_batch(Body body) {
#pragma unroll 1
    for (int first = 0; first < sequences_; first += kThreads) {
      if (sequences_ > kThreads) {
        __syncthreads();  // the last batch has been read
        load_batch(first);
      }
      body(first);
    }
  }

  /// Each lane tries a candidate on its warp's share of the sequences.
  SUREKERN_DEVICE int best_limit() {
    __shared__ float2 totals[kWarps];
    __shared__ Words estimates[kWarps][32];
    float steps = 0;
    int longest = 0;
    for_each_batch([&](int) {
      const SequenceWork& work = works()[threadIdx.x];
      steps += work.busy_tiles * work.mean;
      longest = greater(longest, work.longest);
    });
    const float2 of_warp{warp_sum(steps), __int_as_float(__reduce_max_sync(kWholeWarp, longest))};
    if (lane() == 0) totals[warp()] = of_warp;
    __syncthreads();  // every warp's totals are written
    steps = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      steps += totals[other].x;
      longest = greater(longest, __float_as_int(totals[other].y));
    }

    const int limit = candidate_limit(lane(), longest, steps, tiling_);
    Estimate share, whole;
    for_each_batch([&](int first) {
#pragma unroll 1
      for (int own = warp(); own < lesser(sequences_ - first, kThreads); own += kWarps)
        share.add(works()[own], limit, tiling_);
    });
    estimates[warp()][lane()] = bit_cast<Words>(share);
    __syncthreads();  // and its estimates
#pragma unroll
    for (int other = 0; other < kWarps; ++other) whole.add(bit_cast<Estimate>(estimates[other][lane()]));
    // Times are not negative, so they rank as their bits do.
    const unsigned time = __float_as_uint(whole.time(tiling_));
    const unsigned best = __ballot_sync(kWholeWarp, time == __reduce_min_sync(kWholeWarp, time));
    return __shfl_sync(kWholeWarp, limit, __ffs(best) - 1);
  }

  const AttentionProblem& problem_;
  const Tiling& tiling_;
  int sequences_;
  Sequence sequence_;
  bool has_bad_offsets_ = false;
};

/// By a whole warp. The sequence whose share of what `kFirst` counts holds `wanted`.
template <int SequencePlan::* kFirst>
SUREKERN_DEVICE int find_sequence(const SequencePlan* plans, int sequences, int wanted) {
  int found = 0;
#pragma unroll 1
  for (int bits = (31 - __clz(sequences - 1)) / 5 * 5; bits >= 0 && sequences > 1; bits -= 5) {
    const unsigned number = found + (fresh_thread_number() % 32 << bits);
    const bool is_before = number < unsigned(sequences) && plans[number].*kFirst <= wanted;
    found += (__popc(__ballot_sync(kWholeWarp, is_before)) - 1) << bits;
  }
  return found;
}

}  // namespace surekern::detail::fmha
