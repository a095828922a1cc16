// How sampling is laid out on a GPU.
//
// A row is cut into sheets of 16384 logits, and thread t takes the same 32 places in each: its column. A
// round is one or more sheets, and a thread's part of a round is a segment. The vocabulary alone decides all
// this, and a cluster only shares out the rounds, so no result depends on the batch.
#pragma once

#include "surekern/topp/ranking.h"

namespace surekern::detail::topp {

/// One thread for each bin of the selection.
inline constexpr int kSamplingThreads = kBins;
inline constexpr int kSheetRun = 32;
inline constexpr int kSheet = kSamplingThreads * kSheetRun;
/// More rounds make shorter segments, so later passes skip more, but each costs 4 KiB of shared memory.
inline constexpr int kMaxRounds = 12;
/// The largest cluster that every GPU with clusters can launch.
inline constexpr int kSamplingMaxBlocks = 8;
/// Up to this k, the k-th highest of the columns' maxima leaves few enough tokens for one a thread.
inline constexpr int kMostShortlistK = kSamplingThreads / 2;
/// Without a top-k, a shortlist for this k is tried. A longer one holds more nuclei, but takes longer to
/// sort.
inline constexpr int kNucleusShortlistK = 100;
/// Not if its last token would have this much of the first's probability: the nucleus then hardly ever fits.
inline constexpr float kFlatShortlist = 1.0f / 64;
inline constexpr int kShortlistArrays = 4;
/// Enough for a k of about 5000 in one block. Tokens beyond that are read again in each pass.
inline constexpr int kMostKeptArrays = 24;

struct SamplingPlan {
  int blocks_per_row;
  int rounds, sheets_per_round;
  int rounds_per_block;
  /// Arrays of 8 bytes a thread, after the summaries: the shortlist, or each thread's highest tokens.
  int spare_arrays;
  int id_bits;

  int shared_bytes() const { return (rounds_per_block + spare_arrays) * kSamplingThreads * 8; }
};

/// A block has a multiprocessor to itself, and clusters of more than two leave about a tenth of those unused.
inline bool fit_at_once(int64_t rows, int blocks_per_row, const GpuFacts& gpu) {
  return gpu.has_clusters &&
         rows * blocks_per_row <= gpu.multiprocessors * (blocks_per_row > 2 ? 9 : 10) / 10;
}

/// A few rows more than whole waves would keep most of the GPU waiting for them. They go first, on clusters,
/// and the others fill the multiprocessors beside them.
inline int64_t rows_of_next_launch(int64_t left, int32_t vocabulary, const GpuFacts& gpu) {
  const int64_t extra = left % gpu.multiprocessors;
  return vocabulary > kSheet && extra > 0 && fit_at_once(extra, 2, gpu) ? extra
                                                                        : lesser(left, kMaxGridBlocks);
}

inline SamplingPlan plan_sampling(const SamplingProblem& problem, int64_t rows, const GpuFacts& gpu) {
  SamplingPlan plan{};
  const int sheets = greater(ceil_div(problem.vocabulary, kSheet), 1);
  plan.sheets_per_round = ceil_div(sheets, kMaxRounds);
  plan.rounds = ceil_div(sheets, plan.sheets_per_round);
  plan.id_bits = bits_for(problem.vocabulary);

  const bool k_varies = problem.state.slots > 0 || problem.arrays[SamplingProblem::kTopK];
  const int64_t k = problem.numbers.top_k < problem.vocabulary ? problem.numbers.top_k : 0;
  int& blocks = plan.blocks_per_row = 1;
  // Large clusters waste more time at barriers, so beside other rows they get half the GPU.
  const auto crowd = [&] { return blocks > 1 && rows < problem.rows.count ? 2 * rows : rows; };
  while (blocks < lesser(kSamplingMaxBlocks, plan.rounds) && fit_at_once(crowd(), 2 * blocks, gpu))
    blocks *= 2;
  plan.rounds_per_block = ceil_div(plan.rounds, blocks);
  // Shared memory is taken from the L1 cache, which holds the loads in flight.
  const int wanted = k_varies || k > kMostShortlistK ? kMostKeptArrays : kShortlistArrays;
  plan.spare_arrays =
      lesser(wanted, gpu.shared_bytes_per_block / (kSamplingThreads * 8) - plan.rounds_per_block);
  return plan;
}

}  // namespace surekern::detail::topp
