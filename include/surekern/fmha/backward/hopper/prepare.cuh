// The kernel before `Pass::all`, which does what that has no registers or no band for.
#pragma once

#include "surekern/fmha/backward/band.cuh"

namespace surekern::detail::fmha {

inline constexpr int kBlankRows = 32, kPreparingThreads = 128;

/// For the queries that see no key, and so meet no band. A block takes some rows of all the heads.
template <class T>
SUREKERN_DEVICE void write_blank_dq(const GradientProblem& problem, unsigned block) {
  const Division place = divide(block, problem.tiles(false, kBlankRows));
  const Band<int> band = problem.band<int>(false, place.quotient, 0, place.remainder, kBlankRows);
  const auto blank = Pack<T, 4>::filled(band.blank());
#pragma unroll 1
  for (int row = 0; row < lesser(band.rows, kBlankRows); ++row) {
    if (band.live.holds(row)) continue;
#pragma unroll 1
    for (int head = threadIdx.x / 32; head < problem.heads; head += kPreparingThreads / 32) {
      const int column = threadIdx.x % 32 * 4;
      if (column < problem.head_size)
        blank.store(problem.grad_q.at<T>(band.index, band.first_row + row, head) + column);
    }
  }
}

/// In the first blocks, each thread describes a band.
template <class T, class Tiles>
__global__ void __launch_bounds__(kPreparingThreads)
    prepare_bands_kernel(const __grid_constant__ PassParams params, unsigned describing_blocks) {
  start_beside_previous_kernel();
  if (blockIdx.x >= describing_blocks)
    return write_blank_dq<T>(params.problem, blockIdx.x - describing_blocks);
  if (const int number = blockIdx.x * kPreparingThreads + threadIdx.x; number < params.order.items()) {
    Sequence sequence;
    Band<int>& band = params.workspace.band(number);
    // Its gaps are copied too. A memset of the band would go byte by byte.
    memset(__builtin_assume_aligned(&band, alignof(Band<int>)), 0, sizeof band);
    describe_band<Tiles>(params, number, band, sequence);
  }
  wait_for_earlier_kernels();
}

/// Straight after the kernel for the rows' terms.
template <class T, class Tiles>
Status prepare_bands(const PassParams& params, Cuda cuda) {
  static_assert(Tiles::kRows == kBandKeys);
  const GradientProblem& problem = params.problem;
  const bool all_see_a_key =
      !problem.has_lengths &&
      problem.whole_sequence(problem.q_length, problem.k_length).seeing().covers({0, problem.q_length});
  const unsigned describing = ceil_div(params.order.items(), kPreparingThreads);
  const int64_t blanking = all_see_a_key ? 0 : problem.batch * problem.tiles(false, kBlankRows);
  return launch<prepare_bands_kernel<T, Tiles>>({describing + blanking, kPreparingThreads}, cuda, params,
                                                describing);
}

}  // namespace surekern::detail::fmha
