// How the general kernel is laid out on a GPU.
#pragma once

#include "surekern/fmha/args.h"

namespace surekern::detail::fmha {

/// The general kernel's block: 64 queries against tiles of 64 keys, for up to 128 columns of the output.
inline constexpr int kGeneralThreads = 256;
inline constexpr int kGeneralTile = 64;
inline constexpr int kGeneralColumns = 128;

struct GeneralPlan {
  int64_t query_tiles;
  int64_t column_slices;
  int64_t items;
  int64_t blocks;
};

inline GeneralPlan plan_general(const AttentionProblem& problem) {
  const int64_t query_tiles = problem.query_tiles(kGeneralTile);
  const int64_t column_slices = ceil_div(problem.value_size, kGeneralColumns);
  const int64_t items = problem.batch * problem.heads * query_tiles * column_slices;
  return {query_tiles, column_slices, items, lesser(items, kMaxGridBlocks)};
}

}  // namespace surekern::detail::fmha
