// Which of attention's kernels serve a call on a given GPU.
#pragma once

#include "surekern/fmha/decode/tuning.h"
#include "surekern/fmha/hopper/tuning.h"
#include "surekern/fmha/portable/tuning.h"

namespace surekern::detail::fmha {

struct AttentionChoice {
  /// The decoding kernel goes first. In a packed batch it leaves the long sequences to `rest`.
  bool decodes;
  TileKernel rest;
};

/// The Hopper kernel has too few loading warps to copy an element at a time.
inline bool prefers_hopper(const AttentionProblem& problem) {
  if (problem.q.dtype == DType::float32 || problem.value_size > kMaxHopperValueSize) return false;
  if (problem.batch_invariant) return true;
  const WideAccess access = hopper_access(problem), chunks = chunk_access(problem);
  if (problem.pages) return access.q && chunks.inputs();
  return access.inputs() && (!is_short(problem) || !is_plain_on_hopper(problem));
}

/// Past one team's rows, mma.sync no longer keeps up with memory, and Hopper's packed tiles do.
inline bool has_too_many_rows_to_decode(const AttentionProblem& problem, const DecodingShape& shape) {
  return shape.teams_per_head > 1 && problem.k_length >= kFewestKeysToDivide &&
         cache_loading(problem) == CacheLoading::mapped;
}

inline AttentionChoice choose_kernels(const AttentionProblem& problem, const DecodingShape& shape,
                                      AttentionKernel allowed, bool has_decoding_scratch,
                                      const GpuFacts& gpu) {
  if (allowed == AttentionKernel::general || !tensor_cores_serve(problem) ||
      !kServedWithOptions.covers(features_of(problem)))
    return {false, TileKernel::general};
  if (allowed == AttentionKernel::portable) return {false, TileKernel::portable};
  const TileKernel tiles =
      gpu.has_wgmma && prefers_hopper(problem) ? TileKernel::hopper : TileKernel::portable;
  if (!has_decoding_scratch || !decoding_serves(problem, shape, gpu)) return {false, tiles};
  if (tiles == TileKernel::hopper && has_too_many_rows_to_decode(problem, shape)) return {false, tiles};
  return {true, problem.q_length <= shape.queries ? TileKernel::none : tiles};
}

}  // namespace surekern::detail::fmha
