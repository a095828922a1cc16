// Summing moments over a row. A block is blockDim.y rows of blockDim.x threads.
//
// The order is one tree: a lane's chunks in pairs, then neighbouring lanes, neighbouring pairs of them, and
// so on through the spans of a block and the blocks of a cluster, with zeros past each end. Which thread adds
// which part of it does not change the bits.
#pragma once

#include "surekern/cuda/cluster.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/norm/args.h"
#include "surekern/norm/tuning.h"

namespace surekern::detail::norm {

/// Over every `kKinds`-th lane of each aligned group of `lanes`, a power of two up to `kMost`.
template <int kMost, int kKinds = 2>
SUREKERN_DEVICE float sum_over_like_lanes(float own, int lanes) {
#pragma unroll
  for (int distance = kKinds; distance < kMost && distance < lanes; distance *= 2)
    own += __shfl_xor_sync(kWholeWarp, own, distance);
  return own;
}

/// The whole cluster calls it, at most once for each `kPass`. Each has partial sums of its own, so none is
/// overwritten while another warp may still read it.
template <int kPass>
SUREKERN_DEVICE Moments sum_over_row(Moments moments, const Cluster& cluster) {
  alignas(16) __shared__ float of_warps[2][kNormMaxThreads / 32], of_block[2];
  if (blockDim.x == 1) return moments;
  // From here on, even lanes carry the sum and odd lanes the squares, which halves the shuffles.
  const unsigned lane = threadIdx.x % 32, kind = lane % 2, pair = lane / 2;
  float own = (kind ? moments.squares : moments.sum) +
              __shfl_xor_sync(kWholeWarp, kind ? moments.sum : moments.squares, 1);
  own = blockDim.x < 32 ? sum_over_like_lanes<16>(own, blockDim.x) : sum_over_like_lanes<32>(own, 32);
  if (blockDim.x > 32) {
    const unsigned warps = blockDim.x / 32, warp = threadIdx.x / 32,
                   padded = warps <= 4   ? 4
                            : warps <= 8 ? 8
                                         : 16;
    float* const of_row = of_warps[kind] + threadIdx.y * padded;
    if (pair == 0 || (warp == warps - 1 && warp + pair < padded)) of_row[warp + pair] = pair == 0 ? own : 0;
    __syncthreads();  // every warp's sums are written
    const float4 four = reinterpret_cast<const float4*>(of_row)[pair & (padded / 4 - 1)];
    own = sum_over_like_lanes<kNormMaxThreads / 64>((four.x + four.y) + (four.z + four.w), padded / 2);
    if (cluster.blocks > 1) {
      if (threadIdx.x < 2) of_block[kind] = own;
      cluster.sync();  // every block's sums are written
      own = sum_over_like_lanes<2 * kNormMaxBlocks>(cluster.read(pair & (cluster.blocks - 1), of_block[kind]),
                                                    2 * cluster.blocks);
    }
  }
  const float other = __shfl_xor_sync(kWholeWarp, own, 1);
  return {kind ? other : own, kind ? own : other};
}

/// Whether it holds for any of the rows that sum together. The threads of one row agree on it.
SUREKERN_DEVICE bool for_any_row(bool holds) {
  if (blockDim.x <= 32) return __any_sync(kWholeWarp, holds);
  return blockDim.y == 1 ? holds : __syncthreads_or(holds);
}

}  // namespace surekern::detail::norm
