// Fills the workspace before a kernel that takes tiles of queries. After a counter, it holds a summary of
// each row of the mask, or for a paged cache a flag for each sequence and the list of tiles that are left to
// do.
//
// Padding, causal and window masks hide all but one run of keys. From the summary, attention skips the tiles
// outside that run, and reads the mask only at its ends.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/args.h"

namespace surekern::detail::fmha {

struct alignas(16) MaskSpan {
  Interval<int> seen;   ///< Every other key is hidden.
  Interval<int> clear;  ///< The mask leaves these scores as they are.
};
static_assert(sizeof(MaskSpan) == kWorkspaceUnit);

struct TileWorkspace {
  void* data;
  /// Packed sequences with at most this many rows have their results already.
  int decoded_rows;
};

/// Where the workspace's parts are. Any may be null.
struct AttentionScratch {
  int* counter = nullptr;
  /// For packed queries on pages, where most tiles may be empty or decoded: the others' numbers, and their
  /// count.
  int *tiles = nullptr, *tile_count = nullptr;
  /// (batch, H, Lq), broadcast as the mask is.
  Strided<3> spans;
  int64_t span_count = 0;
};

/// Gathers a `MaskSpan` from a flag of each kind for each place. A lane adds its places in rising order.
class SpanOfFlags {
 public:
  /// Bit i is the flag of place `first + i`.
  SUREKERN_DEVICE void add(int first, uint32_t seen, uint32_t clear) {
    include(span_.seen, first, seen);
    include(span_.clear, first, clear);
    clear_count_ += __popc(clear);
  }

  /// By the whole warp. Clear places count only if they are one run.
  SUREKERN_DEVICE MaskSpan of_warp() const {
    const auto joined = [](Interval<int> range) {
      return Interval<int>{__reduce_min_sync(kWholeWarp, range.begin),
                           __reduce_max_sync(kWholeWarp, range.end)};
    };
    const Interval<int> seen = joined(span_.seen), clear = joined(span_.clear);
    return {seen,
            __reduce_add_sync(kWholeWarp, clear_count_) == clear.end - clear.begin ? clear : Interval<int>{}};
  }

 private:
  /// Past any place that the tensor core kernels meet.
  static constexpr int kNone = 1 << 30;

  static SUREKERN_DEVICE void include(Interval<int>& range, int first, uint32_t bits) {
    if (bits) range = {lesser(range.begin, first + __ffs(bits) - 1), first + 32 - __clz(bits)};
  }

  MaskSpan span_{{kNone, 0}, {kNone, 0}};
  int clear_count_ = 0;
};

/// By a whole warp.
template <class Entry>
SUREKERN_DEVICE MaskSpan summarise_mask_row(const Entry* row, int64_t stride, int keys) {
  constexpr int kRun = 16 / sizeof(Entry);
  const bool is_wide = stride == 1 && reinterpret_cast<uintptr_t>(row) % 16 == 0;
  SpanOfFlags flags;
#pragma unroll 2
  for (int first = threadIdx.x % 32 * kRun; first < keys; first += 32 * kRun) {
    Entry entries[kRun];
    if (is_wide && first + kRun <= keys) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(row + first);
      __builtin_memcpy(entries, &chunk, sizeof chunk);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) entries[i] = row[lesser(first + i, keys - 1) * stride];
    }
    uint32_t seen = 0, clear = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float term = ScoreRule::mask_term(entries[i]);
      seen |= uint32_t{term != -kInfinity} << i;
      clear |= uint32_t{term == 0} << i;
    }
    const uint32_t in_row = (1u << lesser(keys - first, kRun)) - 1;
    flags.add(first, seen & in_row, clear & in_row);
  }
  return flags.of_warp();
}

inline constexpr int kSpansPerBlock = 4;

/// A template only so that several units may define it.
template <int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 8)
    fill_workspace_kernel(const AttentionScratch scratch, const Strided<4> mask, int keys) {
  wait_for_earlier_kernels();
  if (blockIdx.x == 0 && threadIdx.x == 0) *scratch.counter = 0;
  for (int64_t number = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; number < scratch.span_count;
       number += int64_t{gridDim.x} * kWarps) {
    int64_t offset = 0, rest = number;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (scratch.spans.strides[axis] == 0) continue;
      const Division place = divide(rest, scratch.spans.strides[axis]);
      offset += place.quotient * mask.strides[axis];
      rest = place.remainder;
    }
    const MaskSpan span = dispatch_mask(mask.dtype, [&](auto type) {
      return summarise_mask_row(mask.at<const typename decltype(type)::type>() + offset, mask.strides[3],
                                keys);
    });
    if (threadIdx.x % 32 == 0) scratch.spans.at<MaskSpan>()[number] = span;
  }
}

/// By a whole block, in rising order.
template <int kThreads>
SUREKERN_DEVICE void list_tiles(const AttentionProblem& problem, const AttentionScratch& scratch,
                                int tile_queries, int decoded_rows) {
  __shared__ int of_warps[kThreads / 32];
  const int tiles = int(problem.query_tiles(tile_queries));
  int listed = 0;
  for (int first = 0; first < tiles; first += kThreads) {
    const int tile = first + threadIdx.x;
    const auto place = problem.place(0, lesser(tile, tiles - 1), tile_queries);
    const bool is_left =
        tile < tiles && place.first_row < place.sequence.rows && place.sequence.rows > decoded_rows;
    const unsigned lanes = __ballot_sync(kWholeWarp, is_left);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = __popc(lanes);
    __syncthreads();  // every warp's count is written
    int number = listed + __popc(lanes & ((1u << threadIdx.x % 32) - 1));
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      if (warp < threadIdx.x / 32) number += of_warps[warp];
      listed += of_warps[warp];
    }
    if (is_left) scratch.tiles[number] = tile;
    __syncthreads();  // and read
  }
  if (threadIdx.x == 0) *scratch.tile_count = listed;
}

/// A bad page spoils its whole sequence, also the tiles that do not reach it. The first block lists the
/// tiles.
template <int kThreads>
__global__ void __launch_bounds__(kThreads, 2)
    check_pages_kernel(const __grid_constant__ AttentionProblem problem, const AttentionScratch scratch,
                       int* has_bad_page, int tile_queries, int decoded_rows) {
  wait_for_earlier_kernels();
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *scratch.counter = 0;
    if (scratch.tiles) list_tiles<kThreads>(problem, scratch, tile_queries, decoded_rows);
    return;
  }
  for (int64_t number = blockIdx.x - 1; number < problem.sequence_count(); number += gridDim.x - 1) {
    const Sequence sequence = problem.sequence(number);
    const bool looks = sequence.queries > 0 && sequence.rows > decoded_rows;
    const int is_bad = __syncthreads_or(
        looks && problem.pages.find_bad_entry(sequence.index, sequence.keys, threadIdx.x, kThreads) >= 0);
    if (threadIdx.x == 0) has_bad_page[number] = is_bad;
  }
}

/// Lists the tiles if `tile_queries` is not 0. The problem then knows which sequences have bad pages.
template <int kThreads = 256>
Status launch_page_check(AttentionProblem& problem, TileWorkspace workspace, int tile_queries, Cuda cuda,
                         AttentionScratch& scratch) {
  scratch.counter = static_cast<int*>(workspace.data);
  int* const has_bad_page = scratch.counter + kWorkspaceUnit / sizeof(int);
  if (problem.is_packed() && tile_queries > 0) {
    scratch.tile_count = scratch.counter + 1;
    scratch.tiles = has_bad_page + problem.sequence_count();
  }
  const int64_t blocks = lesser(1 + problem.sequence_count(), kMaxGridBlocks);
  SUREKERN_TRY(launch<check_pages_kernel<kThreads>>({blocks, kThreads}, cuda, problem, scratch, has_bad_page,
                                                    tile_queries, workspace.decoded_rows));
  problem.has_bad_page = has_bad_page;
  return {};
}

/// Launches nothing unless there are pages or a mask, or the kernel `counts` its items.
template <int kWarps = kSpansPerBlock>
Status fill_workspace(AttentionProblem& problem, TileWorkspace workspace, int tile_queries, bool counts,
                      Cuda cuda, AttentionScratch& scratch) {
  if (problem.pages) return launch_page_check(problem, workspace, tile_queries, cuda, scratch);
  if (!workspace.data || !(counts || problem.mask)) return {};
  scratch.counter = static_cast<int*>(workspace.data);
  if (problem.mask) {
    scratch.spans.data = static_cast<MaskSpan*>(workspace.data) + 1;
    scratch.span_count = 1;
    const int64_t sizes[] = {problem.batch, problem.heads, problem.q_length};
    for (int axis = 2; axis >= 0; --axis) {
      if (problem.mask.strides[axis] == 0) continue;
      scratch.spans.strides[axis] = scratch.span_count;
      scratch.span_count *= sizes[axis];
    }
  }
  const int64_t blocks = lesser(scratch.span_count / kWarps + 1, kMaxGridBlocks);
  return launch<fill_workspace_kernel<kWarps>>({blocks, 32 * kWarps}, cuda, scratch, problem.mask,
                                               int(problem.k_length));
}

}  // namespace surekern::detail::fmha
