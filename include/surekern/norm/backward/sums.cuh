// Four sums over a row, time after time. A block is blockDim.y rows of blockDim.x threads, at least four.
#pragma once

#include "surekern/norm/sums.cuh"

namespace surekern::detail {

class RowSummer {
 public:
  SUREKERN_DEVICE explicit RowSummer(int cluster_blocks) : cluster_(cluster_blocks) {}

  /// The whole cluster calls it. Calls use two sets of partial sums in turn: a set is written again only
  /// after the next call's barrier, by which time it has been read.
  SUREKERN_DEVICE float4 sum(float4 terms) {
    __shared__ float of_warps[2][kNormMaxThreads / 32][4], of_block[2][4];
    // From here on a lane carries only one of the four sums, which quarters the shuffles.
    const unsigned lane = threadIdx.x % 32, kind = lane % 4;
    const auto trade = [&](float low, float high, int bit) {
      return (kind & bit ? high : low) + __shfl_xor_sync(kWholeWarp, kind & bit ? low : high, bit);
    };
    float own = sum_over_like_lanes<32, 4>(trade(trade(terms.x, terms.y, 1), trade(terms.z, terms.w, 1), 2),
                                           blockDim.x);
    if (blockDim.x > 32) {
      const unsigned warps = blockDim.x / 32, warp = lane / 4;
      const auto of_row = of_warps[turn_] + threadIdx.y * warps;
      if (lane < 4) of_row[threadIdx.x / 32][kind] = own;
      __syncthreads();  // every warp's sums are written
      own = sum_over_like_lanes<32, 4>(
          (warp < warps ? of_row[warp][kind] : 0.0f) + (warp + 8 < warps ? of_row[warp + 8][kind] : 0.0f),
          32);
      if (cluster_.blocks > 1) {
        if (threadIdx.x < 4) of_block[turn_][kind] = own;
        cluster_.sync();  // every block's sums are written
        own = sum_over_like_lanes<32, 4>(
            int(warp) < cluster_.blocks ? cluster_.read(warp, of_block[turn_][kind]) : 0.0f, 32);
      }
      turn_ ^= 1;
    }
    const auto of_kind = [&](int wanted) { return __shfl_sync(kWholeWarp, own, wanted, 4); };
    return {of_kind(0), of_kind(1), of_kind(2), of_kind(3)};
  }

  SUREKERN_DEVICE void finish() const {
    if (cluster_.blocks > 1) cluster_.sync();  // no block ends before the others have read its sums
  }

 private:
  Cluster cluster_;
  int turn_ = 0;
};

}  // namespace surekern::detail
