// A row's highest tokens, sorted, one a thread. Where the filters keep no others, they and the draw take a
// few barriers and no pass over the row.
#pragma once

#include "surekern/topp/column.cuh"
#include "surekern/topp/exchange.cuh"
#include "surekern/topp/filters.h"

namespace surekern::detail::topp {

class Shortlist {
 public:
  /// A block's number of listed tokens, and the mass of all its tokens.
  struct Header {
    uint32_t count;
    Mass mass;
  };

  /// `memory` has `kShortlistArrays` words a thread.
  SUREKERN_DEVICE Shortlist(const Ranking& ranking, uint64_t* memory)
      : ranking_(ranking),
        own_(memory),
        unsorted_(memory + kSamplingThreads),
        depths_(memory + 2 * kSamplingThreads),
        masses_(memory + 3 * kSamplingThreads) {}

  /// Gives every block all tokens from `lowest` up that it `keeps`. False if there are more than threads.
  /// `own.count` is 0, and `own.mass` is needed unless the row `has_top_k`.
  template <class T, class Keeps>
  SUREKERN_DEVICE bool gather(const Column<T>& column, Exchange& exchange, float lowest, Keeps keeps,
                              Header& own, bool has_top_k) {
    uint32_t place = 0;
    column.for_each_token(lowest, [&](float logit, int32_t id) {
      if (!keeps(logit, id)) return;
      if (place < kSamplingThreads) place = atomicAdd(&own.count, 1);
      if (place < kSamplingThreads) own_[place] = ranking_.depth(logit, id);
    });
    exchange.cluster.sync();  // every block's own list is whole

    const int lane = threadIdx.x % 32;
    const bool reads = lane < exchange.cluster.blocks;
    const uint32_t theirs = reads ? exchange.cluster.read(lane, own.count) : 0;
    whole_mass_ = Exchange::quick_sum(reads && !has_top_k ? exchange.cluster.read(lane, own.mass) : 0);
    uint32_t from_block = 0, from_place = 0;
#pragma unroll
    for (int block = 0; block < kSamplingMaxBlocks; ++block) {
      const uint32_t count = __shfl_sync(kWholeWarp, theirs, block);
      const bool is_theirs = threadIdx.x - count_ < count;
      from_block = is_theirs ? block : from_block;
      from_place = is_theirs ? threadIdx.x - count_ : from_place;
      count_ += count;
    }
    if (count_ > kSamplingThreads) return false;
    unsorted_[threadIdx.x] =
        threadIdx.x < count_ ? exchange.cluster.read(from_block, own_[from_place]) : kKeepAll;
    __syncthreads();  // the whole list is here
    sort();
    __syncthreads();  // and in order
    return true;
  }

  SUREKERN_DEVICE uint32_t count() const { return count_; }
  SUREKERN_DEVICE Depth operator[](uint32_t place) const { return depths_[place]; }

  /// False if tokens off the list may be kept.
  SUREKERN_DEVICE bool apply_filters(Exchange& exchange, const RowSettings& settings, Outcome& outcome) {
    const Mass whole = whole_mass_;
    const bool is_own = threadIdx.x < (whole ? count_ : lesser(count_, uint32_t(settings.top_k)));
    const Depth depth = is_own ? depths_[threadIdx.x] : kKeepAll;
    const Mass weight = is_own ? weight_of(ranking_.lowest_logit(depth), ranking_) : 0;
    const Exchange::Prefix prefix = exchange.prefix(weight);
    masses_[threadIdx.x] = prefix.before + weight;  // the next barrier publishes it

    const bool in_nucleus = prefix.before < nucleus_of(whole ? whole : prefix.total, settings.top_p);
    const uint32_t kept = __syncthreads_count(in_nucleus && depth < min_p_cut(ranking_, settings));
    if (whole && kept == count_) return false;
    const Mass mass = masses_[kept - 1];
    const int drawn = __syncthreads_count(prefix.before + weight <= draw_position(settings, 0, mass));
    outcome = {depths_[drawn], depths_[kept - 1] + 1, mass};
    return true;
  }

 private:
  /// Four lanes count the tokens that rank above one token.
  SUREKERN_DEVICE void sort() {
#pragma unroll 1
    for (uint32_t first = threadIdx.x / 32 * 8; first < count_; first += kSamplingThreads / 4) {
      const uint32_t token = first + threadIdx.x % 32 / 4;
      const Depth depth = unsorted_[token];
      int rank = 0;
#pragma unroll 1
      for (uint32_t others = 0; others < count_; others += 32) {
#pragma unroll
        for (int pair = 0; pair < 32; pair += 8) {
          const auto two =
              reinterpret_cast<const ulonglong2&>(unsorted_[others + pair + threadIdx.x % 4 * 2]);
          rank += (two.x < depth) + (two.y < depth);
        }
      }
      rank = warp_sum(rank, 4);
      if (token < count_ && threadIdx.x % 4 == 0) depths_[rank] = depth;
    }
  }

  const Ranking& ranking_;
  Depth *own_, *unsorted_, *depths_;
  Mass* masses_;  // through each token
  uint32_t count_ = 0;
  Mass whole_mass_;  // of the row, or 0 if a top-k applies
};

}  // namespace surekern::detail::topp
