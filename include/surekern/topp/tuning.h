// How sampling is laid out on a GPU. No choice here changes a result: all sums are exact.
#pragma once

#include "surekern/topp/ranking.h"

namespace surekern::detail {

/// One thread for each bin of the selection.
inline constexpr int kSamplingThreads = kBins;
/// The largest cluster that every GPU with clusters can launch.
inline constexpr int kSamplingMaxBlocks = 8;

struct SamplingPlan {
  int blocks_per_row;
  /// Each thread owns this many consecutive 16-byte chunks. It is odd, so that neighbouring threads' reads
  /// fall in different banks.
  int thread_chunks;
  /// For the block's slice of the row; 0 if that does not fit, and is read again from memory in each pass.
  int shared_bytes;
  int id_bits;
};

inline SamplingPlan plan_sampling(const SamplingProblem& problem, const GpuFacts& gpu) {
  const int chunk = 16 / size_of(problem.arrays[SamplingProblem::kLogits].dtype);
  const auto chunks_with = [&](int blocks) {
    return ceil_div(problem.vocabulary, blocks * kSamplingThreads * chunk) | 1;
  };
  const auto bytes_with = [&](int blocks) { return int64_t{chunks_with(blocks)} * kSamplingThreads * 16; };
  // With two blocks on a multiprocessor, one loads while the other computes.
  constexpr int kOwnSharedBytes = 8192;
  const int64_t bytes_for_two = gpu.shared_bytes_per_block / 2 - kOwnSharedBytes;
  // Below this, a cluster's barriers cost more than sharing the row saves.
  constexpr int kFewestChunks = 3;

  int blocks = 1;
  while (gpu.has_clusters && blocks < kSamplingMaxBlocks) {
    const bool gpu_has_room = problem.rows.count * blocks * 2 <= gpu.multiprocessors;
    if (bytes_with(blocks) <= bytes_for_two && !(gpu_has_room && chunks_with(blocks) > kFewestChunks)) break;
    blocks *= 2;
  }
  const bool fits = bytes_with(blocks) <= gpu.shared_bytes_per_block;
  return {blocks, chunks_with(blocks), fits ? int(bytes_with(blocks)) : 0, bits_for(problem.vocabulary)};
}

}  // namespace surekern::detail
