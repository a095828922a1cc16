// merge_attention on a GPU: a few neighbouring lanes share a row.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/merge/args.h"

namespace surekern::detail::fmha {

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
  const MergeShares shares = has_row ? shares_of(problem, offsets) : MergeShares{};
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
  return run_checked(args, cuda, [cuda](const MergeProblem& problem, auto type) {
    using Element = typename decltype(type)::type;
    constexpr int kCount = kChunk<Element>;
    return problem.has_whole_chunks(kCount) ? launch_merge<Element, kCount>(problem, cuda)
                                            : launch_merge<Element, 1>(problem, cuda);
  });
}

/// A lane takes whole chunks whether or not it can access them `kWide`, so the layout changes no bit.
template <class T, bool kWide>
__global__ void __launch_bounds__(kMergeThreads, 2)
    merge_gradients_kernel(const __grid_constant__ MergeGradientProblem problem, int lane_bits) {
  constexpr int kCount = kWide ? kChunk<T> : 1;
  using Values = Pack<T, kCount>;
  wait_for_earlier_kernels();
  const int64_t row = (int64_t{blockIdx.x} * kMergeThreads + threadIdx.x) >> lane_bits;
  const int lane = threadIdx.x & ((1 << lane_bits) - 1);
  const auto offsets = problem.rows.locate(lesser(row, problem.rows.count - 1));
  const int64_t width = row < problem.rows.count ? problem.width : 0;
  const MergeShares shares = shares_of(problem, offsets);
  float product = 0;
#pragma unroll 1
  for (int64_t first = lane * kChunk<T>; first < width; first += kChunk<T> << lane_bits) {
#pragma unroll 1
    for (int64_t column = first; column < lesser(first + kChunk<T>, width); column += kCount) {
      const auto at = [&](int array) {
        return problem.row<T>(array, offsets) + column * problem.arrays[array].strides[0];
      };
      const Values a = Values::load(at(problem.kOutA)), b = Values::load(at(problem.kOutB)),
                   grad_out = Values::load(at(problem.kGradOut));
#pragma unroll
      for (int i = 0; i < kCount; ++i) product = fmaf(grad_out[i], a[i] - b[i], product);
      const auto shared_out = [&](float share) {
        return Values::of([&](int i) { return share == 0 ? 0.0f : grad_out[i] * share; });
      };
      shared_out(shares.a).store(at(problem.kGradOutA));
      shared_out(shares.b).store(at(problem.kGradOutB));
    }
  }
  product = warp_sum(product, 1 << lane_bits);
  if (row < problem.rows.count && lane == 0) problem.store_lse_gradients(offsets, shares, product);
}

template <class T>
Status merge_backward(const MergeAttentionBackwardArgs<T>& args, Cuda cuda) {
  return run_checked(args, cuda, [cuda](const MergeGradientProblem& problem, auto type) {
    using Element = typename decltype(type)::type;
    const int lane_bits = bits_for(lesser<int64_t>(problem.width / kChunk<Element>, 32));
    const Grid grid{ceil_div<int64_t>(problem.rows.count, kMergeThreads >> lane_bits), kMergeThreads};
    return problem.has_whole_chunks(kChunk<Element>)
               ? launch<merge_gradients_kernel<Element, true>>(grid, cuda, problem, lane_bits)
               : launch<merge_gradients_kernel<Element, false>>(grid, cuda, problem, lane_bits);
  });
}

}  // namespace surekern::detail::fmha
