// What a block of the chunked kernel works on, and its shared memory.
#pragma once

#include "surekern/scan/chunked/chunk.cuh"

namespace surekern::detail::scan {

struct ChunkedWork : Piece {
  int item, chunks, last_tokens;
  int group, first_head, heads, first_column, columns;

  SUREKERN_DEVICE bool find(const ScanParams& params, const ChunkedPlan& plan) {
    const ScanProblem& problem = params.problem;
    const int in_group = blockIdx.x % plan.blocks_a_group;
    group = blockIdx.x / plan.blocks_a_group % problem.groups;
    item = blockIdx.x / plan.blocks_a_group / problem.groups;
    if (!Piece::find(params, item)) return false;
    const int head_in_group = in_group / plan.blocks_a_head * plan.block_heads;
    chunks = int(ceil_div<int64_t>(length, kChunkTokens));
    last_tokens = int(length - int64_t{chunks - 1} * kChunkTokens);
    first_head = group * problem.group_heads + head_in_group;
    heads = lesser(problem.group_heads - head_in_group, plan.block_heads);
    first_column = in_group % plan.blocks_a_head * plan.block_columns;
    columns = lesser(params.columns() - first_column, plan.block_columns);
    return true;
  }

  SUREKERN_DEVICE bool has(int chunk) const { return unsigned(chunk) < unsigned(chunks); }

  /// The rows of a chunk that have tokens. In reverse, the chunks keep their bounds, so padding comes first.
  template <Walk kWalk>
  SUREKERN_DEVICE Interval<int> rows_of(int chunk) const {
    if (kWalk == Walk::changes) return {chunk == 0 ? kChunkTokens - last_tokens : 0, kChunkTokens};
    return {0, chunk + 1 < chunks ? kChunkTokens : last_tokens};
  }

  /// The token in a row, which is counted through all chunks.
  template <Walk kWalk>
  SUREKERN_DEVICE int64_t token_in(int64_t row) const {
    return first + (kWalk == Walk::changes ? int64_t{chunks} * kChunkTokens - 1 - row : row);
  }
};

template <class Chunk>
struct ChunkedShared {
  using Tiles = ChunkTiles<Chunk::kEntries, Chunk::kChannels>;

  ChunkedWork work;
  ChunkDecays decays[kMostStages][Chunk::kMostHeads];
  typename Chunk::Prepared prepared[2];
  typename Chunk::Scratch scratch;
  /// For each head A, dt_bias and the sum of its steps; and for each channel D.
  float rates[Chunk::kMostHeads], biases[Chunk::kMostHeads], step_sums[Chunk::kMostHeads];
  alignas(8) float skips[Chunk::kChannels];
  /// Only the plan's stages exist.
  Tiles stages[kMostStages];

  static constexpr int bytes(int stages) {
    return aligned_shared_bytes<ChunkedShared>() - (kMostStages - stages) * sizeof(Tiles);
  }
};

/// One round of a block's loop.
struct Round {
  int chunk;
  /// The chunk's, and those of the chunks before and after it.
  int stage, free_stage, next_stage;

  SUREKERN_DEVICE void advance(int stages) {
    *this = {chunk + 1, next_stage, stage, next_stage + 1 == stages ? 0 : next_stage + 1};
  }
};

}  // namespace surekern::detail::scan
