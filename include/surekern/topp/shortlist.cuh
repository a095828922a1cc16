// A row's highest tokens, sorted, one a thread. For a small top-k it stands in for the row in filters.h, and
// each pass is then one barrier.
#pragma once

#include "surekern/topp/column.cuh"
#include "surekern/topp/team.cuh"

namespace surekern::detail {

class Shortlist {
 public:
  Ranking ranking;
  int32_t vocabulary;

  /// Gives every block all tokens from `lowest` up. False if there are more than threads. `own_count` is 0.
  template <class T>
  SUREKERN_DEVICE bool gather(const Column<T>& column, Team& team, float lowest, uint32_t& own_count) {
    Depth *own = column.spare_array(0), *all = column.spare_array(1);
    depths_ = column.spare_array(2);
    masses_ = column.spare_array(3);
    column.for_each_token(lowest, [&](float logit, int32_t id) {
      if (const uint32_t place = atomicAdd(&own_count, 1); place < kSamplingThreads) {
        own[place] = ranking.depth(logit, id);
      }
    });
    team.cluster.sync();  // every block's own list is whole

    count_ = 0;
    const Depth* from = nullptr;
#pragma unroll
    for (int block = 0; block < kSamplingMaxBlocks; ++block) {
      const uint32_t theirs = block < team.cluster.blocks ? team.cluster.in_block(block, own_count) : 0;
      if (threadIdx.x - count_ < theirs) from = &team.cluster.in_block(block, own[threadIdx.x - count_]);
      count_ += theirs;
    }
    if (count_ > kSamplingThreads) {
      team.cluster.sync();  // no block reads this one's list or count any more
      return false;
    }
    if (from) all[threadIdx.x] = *from;
    __syncthreads();  // the whole list is here
    sort(all);
    __syncthreads();  // and in order

    own_depth_ = threadIdx.x < count_ ? depths_[threadIdx.x] : kKeepAll;
    const Mass weight = threadIdx.x < count_ ? weight_of(ranking.lowest_logit(own_depth_), ranking) : 0;
    masses_[threadIdx.x] = through_own_ =
        team.prefix(weight).before + weight;  // the next barrier publishes it
    return true;
  }

  SUREKERN_DEVICE Mass weigh(Depth cut) const {
    const int count = __syncthreads_count(own_depth_ < cut);
    return count == 0 ? 0 : masses_[count - 1];
  }
  SUREKERN_DEVICE Depth pick(Mass position) const {
    return depths_[__syncthreads_count(through_own_ <= position)];
  }
  SUREKERN_DEVICE Depth top_token() const { return depths_[0]; }
  SUREKERN_DEVICE Depth cut_by_count(uint32_t count) const { return depths_[lesser(count, count_) - 1] + 1; }
  SUREKERN_DEVICE Depth cut_by_mass(Mass mass, Depth) const { return pick(mass - 1) + 1; }

 private:
  /// Eight lanes count the tokens that rank above one token.
  SUREKERN_DEVICE void sort(const Depth* all) {
#pragma unroll 1
    for (uint32_t first = 0; first < count_; first += kSamplingThreads / 8) {
      const uint32_t token = first + threadIdx.x / 8;
      const Depth depth = token < count_ ? all[token] : 0;
      int rank = 0;
#pragma unroll 4
      for (uint32_t other = threadIdx.x % 8; other < count_; other += 8) rank += all[other] < depth;
      rank = warp_sum(rank, 8);
      if (token < count_ && threadIdx.x % 8 == 0) depths_[rank] = depth;
    }
  }

  Depth* depths_;
  Mass* masses_;  // through each token
  uint32_t count_;
  Depth own_depth_;
  Mass through_own_;
};

}  // namespace surekern::detail
