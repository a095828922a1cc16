// The kernel that fills the workspace before one that takes tiles of queries. Its first block plans, and the
// others check the pages.
#pragma once

#include "surekern/cuda/access.h"
#include "surekern/cuda/l2.cuh"
#include "surekern/fmha/mask_blocks.cuh"
#include "surekern/fmha/planning.cuh"

namespace surekern::detail::fmha {

/// What the caller gave.
struct TileWorkspace {
  char* data;
  const WorkspaceLayout& layout;
  bool has_parts;
  /// As in `Tiling`.
  int decoded_rows = 0;
};

/// Where the workspace's parts are. Any may be null.
struct AttentionScratch {
  int* counter = nullptr;
  int* has_bad_page = nullptr;
  MaskBlocks mask_blocks;
  SequencePlan* plans = nullptr;
  /// Of each row of each part: its reference and sum, and its `part_columns` weighted sums of values.
  float2* part_totals = nullptr;
  float* part_values = nullptr;
  int part_columns = 0;
};

/// Memory would idle while the plans are made, so each sequence's last pages are brought into L2 meanwhile.
struct PagesAhead {
  int pages = 0;
  int bytes[2] = {};  ///< Of a page of keys, and of values.

  PagesAhead() = default;

  PagesAhead(const AttentionProblem& problem, const GpuFacts& gpu) {
    const auto page_bytes = [&](const Strided<4>& cache, int size) {
      const int64_t rows = problem.pages.page_size, heads = problem.kv_heads, elements = rows * heads * size;
      const bool is_one_piece = has_whole_accesses(cache, size, 16) &&
                                lesser(cache.strides[1], cache.strides[2]) >= 0 &&
                                cache.offset(0, rows - 1, heads - 1, size) == elements;
      return is_one_piece && elements < 1 << 20 ? int(elements) * size_of(cache.dtype) : 0;
    };
    bytes[0] = page_bytes(problem.k, problem.head_size);
    bytes[1] = problem.is_latent() ? 0 : page_bytes(problem.v, problem.value_size);
    const int64_t budget = lesser<int64_t>(gpu.l2_bytes / 3 / problem.sequence_count(), 512 << 10);
    pages = int(lesser<int64_t>(budget / greater(bytes[0] + bytes[1], 1), 128));
  }

  /// By a whole block.
  SUREKERN_DEVICE void prefetch(const AttentionProblem& problem, const Sequence& sequence) const {
    const PageTable& table = problem.pages;
    const int back = threadIdx.x / 2, which = threadIdx.x % 2;
    const int64_t key = sequence.keys.end - 1 - back * table.page_size;
    if (back >= pages || bytes[which] == 0 || key < sequence.keys.begin) return;
    const int64_t page = table.entries.integer(sequence.index, divide(key, table.page_size).quotient);
    const Strided<4>& cache = which ? problem.v : problem.k;
    if (table.is_page(page))
      prefetch_to_l2(cache.at<const char>() + cache.offset(page) * size_of(cache.dtype), bytes[which],
                     evict_normally());
  }
};

/// A template only so that several units may define it.
template <int kThreads>
__global__ void __launch_bounds__(kThreads, 2)
    prepare_kernel(const __grid_constant__ AttentionProblem problem,
                   const __grid_constant__ AttentionScratch scratch, const __grid_constant__ Tiling tiling,
                   const __grid_constant__ PagesAhead ahead) {
  touch_parameters(problem);
  wait_for_earlier_kernels();
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *scratch.counter = 0;
    if (scratch.plans) Planner<kThreads>(problem, tiling).write(scratch.plans);
  } else {
    // A bad page spoils its whole sequence, also the tiles that do not reach it.
    for (int64_t number = blockIdx.x - 1; number < problem.sequence_count(); number += gridDim.x - 1) {
      const Sequence sequence = problem.sequence(number);
      const bool looks = sequence.queries > 0 && sequence.rows > tiling.decoded_rows;
      if (looks) ahead.prefetch(problem, sequence);
      const int is_bad = __syncthreads_or(
          looks && problem.pages.find_bad_entry(sequence.index, sequence.keys, threadIdx.x, kThreads) >= 0);
      if (threadIdx.x == 0) scratch.has_bad_page[number] = is_bad;
    }
  }
}

/// The problem then knows which sequences have bad pages.
template <int kThreads = 256>
Status launch_prepare(AttentionProblem& problem, TileWorkspace workspace, AttentionScratch& scratch,
                      const Tiling& tiling, const PagesAhead& ahead, Cuda cuda) {
  scratch.counter = reinterpret_cast<int*>(workspace.data);
  if (problem.pages)
    scratch.has_bad_page = reinterpret_cast<int*>(workspace.data + workspace.layout.bad_pages);
  const int64_t blocks = lesser(1 + (problem.pages ? problem.sequence_count() : 0), kMaxGridBlocks);
  SUREKERN_TRY(launch<prepare_kernel<kThreads>>({blocks, kThreads}, cuda, problem, scratch, tiling, ahead));
  problem.has_bad_page = scratch.has_bad_page;
  return {};
}

}  // namespace surekern::detail::fmha
