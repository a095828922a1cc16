// Linking the readers of a state's rows on a GPU: see core/state_readers.h.
//
// Each warp owns some of the rows, and goes through all the sequences from last to first. No atomic is
// needed, so the lists are in order.
#pragma once

#include "surekern/core/state_readers.h"
#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/warp.cuh"

namespace surekern::detail {

/// Their product is a power of two.
inline constexpr int kLinkingBlocks = 64, kLinkingWarps = 4;

template <class Problem>
__global__ void __launch_bounds__(32 * kLinkingWarps)
    link_readers_kernel(const __grid_constant__ Problem problem) {
  constexpr int kAllWarps = kLinkingBlocks * kLinkingWarps;
  const int warp = blockIdx.x * kLinkingWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto is_own = [&](int64_t row) {
    return (row & (kAllWarps - 1)) == warp && row < problem.slots.rows;
  };
  StateReaders::Row* const rows = problem.readers.rows;
  wait_for_earlier_kernels();
  for (int64_t row = warp + lane * kAllWarps; row < problem.slots.rows; row += 32 * kAllWarps) rows[row] = {};
  for (int64_t first = (problem.sequences - 1) & -32; first >= 0; first -= 32) {
    const int64_t number = first + lane;
    const auto of = problem.sequence(lesser(number, problem.sequences - 1));
    const bool counts = number < problem.sequences && !of.is_blank, reads = counts && is_own(of.row);
    const unsigned alike = __match_any_sync(kWholeWarp, reads ? of.row : StateReaders::kNone);
    const unsigned later = alike >> lane >> 1, earlier = alike & ((1u << lane) - 1);
    __syncwarp();  // the rows hold the sequences after these
    if (reads)
      problem.readers.next_readers[number] = later ? number + __ffs(later) : rows[of.row].first_reader;
    __syncwarp();  // and have been read
    if (reads && !earlier) rows[of.row].first_reader = number;
    if (counts && is_own(of.row_out)) rows[of.row_out].is_written = true;
  }
}

template <class Problem>
Status link_readers(const Problem& problem, Cuda cuda) {
  return launch<link_readers_kernel<Problem>>({kLinkingBlocks, 32 * kLinkingWarps}, cuda, problem);
}

}  // namespace surekern::detail
