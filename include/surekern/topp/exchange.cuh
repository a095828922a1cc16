// Sums and messages among the threads of one row: within a block, and down a column across a cluster.
#pragma once

#include "surekern/cuda/cluster.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/topp/tuning.h"

namespace surekern::detail::topp {

inline constexpr int kSamplingWarps = kSamplingThreads / 32;

/// Exchanges alternate between two sets: by the time that one is written again, the barrier of the exchange
/// in between has seen all its readers finish.
struct ExchangeShared {
  uint64_t of_columns[2][kSamplingThreads];
  uint64_t of_warps[2][kSamplingWarps];
};

/// All threads make each call together.
class Exchange {
 public:
  Cluster cluster;

  SUREKERN_DEVICE Exchange(int blocks, ExchangeShared& shared) : cluster(blocks), shared_(shared) {}

  /// Combines the values of the threads that have this one's number, in every block.
  template <class Value, class Combine>
  SUREKERN_DEVICE Value down_column(Value value, Value neutral, Combine combine) {
    if (cluster.blocks == 1) return value;
    Value& own = reinterpret_cast<Value&>(shared_.of_columns[(sets_ ^= 2) / 2][threadIdx.x]);
    own = value;
    cluster.sync();  // every block has written its own
    Value values[kSamplingMaxBlocks];
#pragma unroll
    for (int block = 0; block < kSamplingMaxBlocks; ++block) {
      values[block] = block < cluster.blocks ? cluster.read(block, own) : neutral;
    }
#pragma unroll
    for (int block = 1; block < kSamplingMaxBlocks; ++block) values[0] = combine(values[0], values[block]);
    return values[0];
  }

  /// Over the block. `combine` may see a value twice.
  template <class Value, class Combine>
  SUREKERN_DEVICE Value extreme(Value value, Combine combine) {
    Value* of_warps = reinterpret_cast<Value*>(next_set());
    value = warp_reduce(value, 32, combine);
    if (lane() == 0) of_warps[warp()] = value;
    __syncthreads();  // every warp has written its own
    return warp_reduce(of_warps[lane() % kSamplingWarps], kSamplingWarps, combine);
  }

  struct Prefix {
    uint64_t before, total;
  };

  /// Over the block.
  SUREKERN_DEVICE Prefix prefix(uint64_t value) {
    uint64_t* of_warps = next_set();
    const uint64_t through = warp_inclusive_sum(value, lane());
    if (lane() == 31) of_warps[warp()] = through;
    __syncthreads();  // every warp has written its own
    const uint64_t of_warp = lane() < kSamplingWarps ? of_warps[lane()] : 0;
    return {quick_sum(lane() < warp() ? of_warp : 0) + through - value, quick_sum(of_warp)};
  }

  /// From the one thread of the block that `sends` to all of them.
  template <class Message>
  SUREKERN_DEVICE Message broadcast(bool sends, const Message& message) {
    static_assert(sizeof(Message) <= sizeof shared_.of_warps[0]);
    Message& slot = *reinterpret_cast<Message*>(next_set());
    if (sends) slot = message;
    __syncthreads();  // it is written
    return slot;
  }

  /// Over the warp, as three 32-bit sums that need no shuffles.
  static SUREKERN_DEVICE uint64_t quick_sum(uint64_t value) {
    const auto sum_from = [value](int bit) {
      return uint64_t{__reduce_add_sync(kWholeWarp, uint32_t(value >> bit) & 0xffffff)} << bit;
    };
    return sum_from(0) + sum_from(24) + sum_from(48);
  }

 private:
  static SUREKERN_DEVICE int lane() { return threadIdx.x % 32; }
  static SUREKERN_DEVICE int warp() { return threadIdx.x / 32; }
  SUREKERN_DEVICE uint64_t* next_set() { return shared_.of_warps[(sets_ ^= 1) % 2]; }

  ExchangeShared& shared_;
  unsigned sets_ = 0;  // a bit for each kind
};

}  // namespace surekern::detail::topp
