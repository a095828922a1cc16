// Four sums over a row, time after time. A block is blockDim.y rows of blockDim.x threads, at least four.
#pragma once

#include "surekern/cuda/inbox.cuh"
#include "surekern/norm/sums.cuh"

namespace surekern::detail::norm {

class RowSummer {
 public:
  /// By the whole cluster. With more than one block, each has a single row of several warps.
  SUREKERN_DEVICE explicit RowSummer(int cluster_blocks) : blocks_(cluster_blocks) {
    if (blocks_ > 1) inbox().open(Cluster(blocks_));
  }

  /// The whole cluster calls it. Calls use two sets of partial sums in turn: a set is written again only
  /// after the next call's barrier, by which time it has been read.
  SUREKERN_DEVICE float4 sum(float4 terms) {
    __shared__ float of_warps[2][kNormMaxThreads / 32][4];
    // From here on a lane carries only one of the four sums, which quarters the shuffles.
    const unsigned lane = threadIdx.x % 32, kind = lane % 4;
    const auto trade = [&](float low, float high, int bit) {
      return (kind & bit ? high : low) + __shfl_xor_sync(kWholeWarp, kind & bit ? low : high, bit);
    };
    float own = sum_over_like_lanes<32, 4>(trade(trade(terms.x, terms.y, 1), trade(terms.z, terms.w, 1), 2),
                                           blockDim.x);
    if (blockDim.x > 32) {
      const unsigned warps = blockDim.x / 32, source = lane / 4;
      const auto of_row = of_warps[round_ % 2] + threadIdx.y * warps;
      if (lane < 4) of_row[threadIdx.x / 32][kind] = own;
      __syncthreads();  // every warp's sums are written, and the inbox's last round is read
      own = sum_over_like_lanes<32, 4>((source < warps ? of_row[source][kind] : 0.0f) +
                                           (source + 8 < warps ? of_row[source + 8][kind] : 0.0f),
                                       32);
      if (blocks_ > 1) {
        if (int(threadIdx.x) < 4 * blocks_)
          inbox().send(round_, source, 4 * Cluster::fresh_rank() + kind, own);
        const float* of_blocks = inbox().receive(round_, 4 * blocks_);
        own = sum_over_like_lanes<32, 4>(int(source) < blocks_ ? of_blocks[lane] : 0.0f, 32);
      }
      ++round_;
    }
    const auto of_kind = [&](int wanted) { return __shfl_sync(kWholeWarp, own, wanted, 4); };
    return {of_kind(0), of_kind(1), of_kind(2), of_kind(3)};
  }

  SUREKERN_DEVICE void finish() const {
    if (blocks_ > 1) Cluster(blocks_).sync();  // no block ends before what it has sent has landed
  }

 private:
  static SUREKERN_DEVICE Inbox<4 * kNormMaxBlocks>& inbox() {
    __shared__ Inbox<4 * kNormMaxBlocks> shared;
    return shared;
  }

  int blocks_;
  unsigned round_ = 0;
};

}  // namespace surekern::detail::norm
