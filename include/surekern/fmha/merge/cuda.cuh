// merge_attention on a GPU: a few neighbouring lanes share a row.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/fmha/merge/args.h"

namespace surekern::detail {

inline constexpr int kMergeThreads = 256;

/// Each access is `kCount` elements.
template <class T, int kCount>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ MergeProblem problem, int lane_bits) {
  using Values = Pack<T, kCount>;
  wait_for_earlier_kernels();
  const int64_t row = (int64_t{blockIdx.x} * kMergeThreads + threadIdx.x) >> lane_bits;
  const int lane = threadIdx.x & ((1 << lane_bits) - 1);
  const auto offsets = problem.rows.locate(lesser(row, problem.rows.count - 1));
  const bool has_row = row < problem.rows.count;
  const MergeShares shares = has_row ? MergeShares::of(*problem.row<float>(problem.kLseA, offsets),
                                                       *problem.row<float>(problem.kLseB, offsets))
                                     : MergeShares{};
  __syncwarp();  // every lane has read lse_a, which lse may be
  if (!has_row) return;
  if (lane == 0) *problem.row<float>(problem.kLse, offsets) = shares.lse;
#pragma unroll 1
  for (int64_t column = lane * kCount; column < problem.width; column += kCount << lane_bits) {
    const auto at = [&](int array) {
      return problem.row<T>(array, offsets) + column * problem.arrays[array].strides[0];
    };
    const Values a = Values::load(at(problem.kOutA)), b = Values::load(at(problem.kOutB));
    Values::of([&](int i) {
      const float from_a = shares.a == 0 ? 0.0f : __fmul_rn(a[i], shares.a);
      return shares.b == 0 ? from_a : fmaf(b[i], shares.b, from_a);
    }).store(at(problem.kOut));
  }
}

template <class T, int kCount>
Status launch_merge(const MergeProblem& problem, Cuda cuda) {
  const int lane_bits = bits_for(lesser<int64_t>(problem.width / kCount, 32));
  const int64_t blocks = ceil_div<int64_t>(problem.rows.count, kMergeThreads >> lane_bits);
  return launch<merge_kernel<T, kCount>>({blocks, kMergeThreads}, cuda, problem, lane_bits);
}

template <class T>
Status merge(const MergeAttentionArgs<T>& args, Cuda cuda) {
  return run_checked(args, [cuda](const MergeProblem& problem, auto type) {
    using Element = typename decltype(type)::type;
    constexpr int kCount = kChunk<Element>;
    bool is_wide = problem.width % kCount == 0;
    for (int array = MergeProblem::kOutA; array <= MergeProblem::kOut; ++array) {
      is_wide &= problem.arrays[array].has_aligned_runs(0, 16) && problem.rows.steps_by(array, kCount);
    }
    return is_wide ? launch_merge<Element, kCount>(problem, cuda) : launch_merge<Element, 1>(problem, cuda);
  });
}

}  // namespace surekern::detail
