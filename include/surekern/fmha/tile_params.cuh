// What the Hopper and portable kernels are launched with, and what is launched before them.
#pragma once

#include "surekern/core/divisor.h"
#include "surekern/fmha/items.h"
#include "surekern/fmha/prepare.cuh"

namespace surekern::detail::fmha {

struct TensorCoreParams {
  AttentionProblem problem;
  Tiling tiling;
  /// Without plans, of all the items.
  ItemOrder order;
  AttentionScratch scratch;
  WideAccess wide;
  MaskStaging mask_staging;
  Divisor by_one, by_group;
  bool folds_unit;

  /// Once the workspace is filled.
  SUREKERN_DEVICE int items() const {
    return scratch.plans ? scratch.plans[problem.sequence_count()].first_item : order.items;
  }

  int64_t most_items() const {
    return int64_t{order.items} + (scratch.part_totals ? tiling.most_added_items : 0);
  }

  /// What the softmax still has to multiply its scores by.
  SUREKERN_DEVICE float softmax_unit() const { return folds_unit ? problem.score.unit : 1.0f; }
};

/// Fills `params` and the workspace, for `workers` blocks at once. With `takes_items`, blocks take one item
/// after another from a counter, if there is one.
template <class Tiles>
Status prepare_tiles(const AttentionProblem& problem, TileWorkspace workspace, const GpuFacts& gpu,
                     int workers, bool takes_items, Cuda cuda, TensorCoreParams& params) {
  const WorkspaceLayout& layout = workspace.layout;
  params.problem = problem;
  params.order = order_items(problem, Tiles::kQueries, gpu);
  params.by_one = Divisor(1);
  params.by_group = Divisor(problem.heads / problem.kv_heads);
  params.folds_unit = folds_unit(problem);
  Tiling& tiling = params.tiling =
      tiling_of<Tiles>(problem, workers, workspace.decoded_rows, workspace.has_parts ? layout.part_rows : 0);

  AttentionScratch& scratch = params.scratch = {};
  if (may_split(problem, tiling)) {
    scratch.part_totals = reinterpret_cast<float2*>(workspace.data + layout.totals_offset());
    scratch.part_values = reinterpret_cast<float*>(workspace.data + layout.values_offset());
    scratch.part_columns = layout.part_columns;
  } else {
    tiling.most_part_rows = 0;
  }
  const bool packs = Tiles::kOptions && wants_packing(problem, Tiles::kQueries, Tiles::kKeys);
  const bool wants_plans = scratch.part_totals || packs || (problem.pages && problem.is_packed());
  if (wants_plans && workspace.has_parts && layout.plans_bytes > 0)
    scratch.plans = reinterpret_cast<SequencePlan*>(workspace.data + layout.parts);
  const bool summarises = problem.mask && !problem.pages && problem.k_length > 0;
  if (summarises) {
    scratch.counter = reinterpret_cast<int*>(workspace.data);
    scratch.mask_blocks = {problem, workspace.data + layout.mask_blocks};
    SUREKERN_TRY(summarise_mask(problem, scratch.mask_blocks, scratch.counter, gpu, cuda));
  }
  const bool needs_counter =
      takes_items && params.order.items > workers && layout.counts_items && !summarises;
  if (!problem.pages && !scratch.plans && !needs_counter) return {};
  const bool reads_ahead =
      problem.pages && scratch.plans && problem.usual_queries * tiling.group <= 2 * Tiles::kQueries;
  return launch_prepare(params.problem, workspace, scratch, tiling,
                        reads_ahead ? PagesAhead(problem, gpu) : PagesAhead{}, cuda);
}

}  // namespace surekern::detail::fmha
