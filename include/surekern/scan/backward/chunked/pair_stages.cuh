// How the pair kernels bring their inputs into shared memory.
#pragma once

#include "surekern/cuda/pipeline.cuh"
#include "surekern/scan/backward/tuning.h"
#include "surekern/scan/chunked/chunk.cuh"

namespace surekern::detail::scan {

struct PairPlan {
  int stages, panels;
  bool copies_wide, stores_wide;
};

/// The first warps of a block have the least arithmetic, so they also do all the copies.
inline constexpr int kCopyThreads = kPairThreads / 2;

/// A ring of stages that is filled some steps ahead of the one in use.
class PairStages {
 public:
  /// `load(step, stage)` starts a step's copies.
  template <class Load>
  SUREKERN_DEVICE PairStages(int stages, int steps, Load load) : stages_(stages), steps_(steps) {
#pragma unroll 1
    while (loaded_ < stages - 1) load_next(load);
  }

  /// The next step's stage, once it is full. The last one is then free again.
  template <bool kForWgmma = false, class Load>
  SUREKERN_DEVICE int next(Load load) {
    if (stages_ == 3) finish_copy_groups<1>();
    if (stages_ == 2) finish_copy_groups<0>();
    if constexpr (kForWgmma) publish_to_async_units();
    __syncthreads();
    load_next(load);
    if (stages_ == 1) {
      finish_copy_groups<0>();
      if constexpr (kForWgmma) publish_to_async_units();
      __syncthreads();
    }
    return free_;
  }

  static constexpr int kMost = 3;

 private:
  template <class Load>
  SUREKERN_DEVICE void load_next(Load load) {
    if (loaded_ < steps_ && threadIdx.x < kCopyThreads) load(loaded_, free_);
    end_copy_group();
    ++loaded_;
    free_ = free_ + 1 == stages_ ? 0 : free_ + 1;
  }

  int stages_, steps_, loaded_ = 0, free_ = 0;
};

/// These are called by the copying threads. This takes `tokens` rows of an array, from `first` on. The rest
/// of the tile becomes 0.
template <class T, class Tile>
SUREKERN_DEVICE void start_span_copy(Tile& tile, const Strided<4>& array, const T* first, int tokens,
                                     int columns, bool is_wide) {
  const TokenRows<T, Walk::scan> source{array, first};
  if (is_wide) {
    start_copying_rows<kCopyThreads, true>(tile, source, 0, {0, tokens, columns}, fresh_thread_number());
  } else {
    gather_rows<kCopyThreads, T>(tile, source, 0, {0, tokens, columns}, fresh_thread_number());
  }
}

template <class T, class Tile>
SUREKERN_DEVICE void start_keys_copy(Tile& tile, const ScanProblem& problem, const PairPlan& plan,
                                     const PairWork& work, bool is_q) {
  const Strided<4>& keys = is_q ? problem.q : problem.k;
  start_span_copy(tile, keys, keys.at<const T>(work.index, work.first, work.group), work.tokens,
                  problem.state_size, plan.copies_wide);
}

/// A step's head, counted from the block's first, and its panel.
struct PanelPlace {
  int head = 0, panel = 0;

  SUREKERN_DEVICE void advance(int panels) {
    if (++panel == panels) panel = 0, ++head;
  }
};

/// The first `bytes` of an object. The rest becomes 0.
template <class Object>
SUREKERN_DEVICE void start_object_copy(Object& to, const void* from, int bytes = sizeof(Object)) {
  const int own = 16 * fresh_thread_number();
#pragma unroll
  for (int first = 0; first < int(sizeof to); first += 16 * kCopyThreads) {
    if (first + 16 * kCopyThreads <= int(sizeof to) || first + own < int(sizeof to))
      start_copy(shared_address(&to) + own + first, static_cast<const char*>(from) + own + first,
                 first + own < bytes);
  }
}

/// Some slices of one head's state, from number `first` on. `kept` is a PairWork's, and not null.
template <class Slice, int kCount>
SUREKERN_DEVICE void start_state_copy(Slice (&to)[kCount], const char* kept, int64_t head_bytes,
                                      int head_in_block, int first) {
  const int skipped = first * int(sizeof(Slice));
  start_object_copy(to, kept + head_in_block * head_bytes + skipped, int(head_bytes) - skipped);
}

/// Also returns the shared memory that a block needs. Only the plan's stages exist.
template <class Shared>
int choose_stages(PairPlan& plan, const GpuFacts& gpu) {
  constexpr int kMost = std::extent_v<decltype(Shared::stages)>;
  const auto bytes = [](int stages) {
    return aligned_shared_bytes<Shared>() - (kMost - stages) * int(sizeof(typename Shared::Stage));
  };
  plan.stages = kMost;
  while (plan.stages > 1 && bytes(plan.stages) > gpu.shared_bytes_per_block) --plan.stages;
  return bytes(plan.stages);
}

}  // namespace surekern::detail::scan
