// The attention kernel for Hopper: 16-bit types, head sizes up to 128.
//
// One block stays on each multiprocessor and works through tiles of queries. One warp chooses the next tile
// and loads Q, K and V by TMA. Each other warpgroup owns 64 of the queries: it starts the next tile's scores
// and the last tile's output together, and computes the softmax while they, or another warpgroup's products,
// are on the tensor cores. The design follows the FlashAttention-3 paper (Shah et al., 2024).
// Keys are taken last to first, so that the tiles which need masking come first.
#pragma once

#include "surekern/cuda/wgmma.cuh"
#include "surekern/fmha/softmax.cuh"
#include "surekern/fmha/tuning.h"

namespace surekern::detail {

struct HopperParams {
  CUtensorMap q_map, k_map, v_map;
  AttentionProblem problem;
  HopperPlan plan;
  /// Hands out items after each block's first. If null, blocks take them in turn.
  int* counter;
};

/// What the producer tells the consumers with each tile of queries. Queries count from the tile's first.
struct HopperWork {
  int index, head, first_query;
  int key_tiles;  ///< -1 when there is no more work
  int queries, key_end, first_query_end;
  bool valid;
};

template <class Tiles>
struct HopperShared {
  Tile<Tiles::kQueries, Tiles::kHeadSize> q[Tiles::kStages];
  Tile<Tiles::kKeys, Tiles::kHeadSize> k[Tiles::kStages], v[Tiles::kStages];
  Tile<Tiles::kQueries, Tiles::kHeadSize> out;
  HopperWork work[Tiles::kStages];  // travels with q
  Ring<Tiles::kStages> q_ring, k_ring, v_ring;
  Barrier edge_landed;

  /// With room to align it.
  static constexpr int bytes() { return sizeof(HopperShared) + 1024; }
};

/// One warp, whose first lane starts the loads.
template <class Tiles>
class HopperProducer {
 public:
  SUREKERN_DEVICE HopperProducer(const HopperParams& params, HopperShared<Tiles>& shared)
      : params_(params), shared_(shared), leads_(threadIdx.x == 0) {}

  SUREKERN_DEVICE void run() {
    uint32_t q_use = 0;
    for (int item = blockIdx.x; item < params_.plan.items; item = next_item(item), ++q_use) {
      const HopperWork work = describe(item);
      if (leads_) send(work, q_use);
      const int kv_head =
          work.head / int(uint32_t(params_.problem.heads) / uint32_t(params_.problem.kv_heads));
      // K runs one tile ahead of V, as the consumers do.
      if (work.key_tiles > 0) load_keys(work, kv_head, work.key_tiles - 1, use_);
      for (int tile = work.key_tiles - 1; tile >= 0; --tile, ++use_) {
        if (tile > 0) load_keys(work, kv_head, tile - 1, use_ + 1);
        load_values(work, kv_head, tile);
      }
    }
    if (leads_) send({0, 0, 0, -1, 0, 0, 0, false}, q_use);
  }

 private:
  SUREKERN_DEVICE int next_item(int item) const {
    if (params_.counter && leads_) item = atomicAdd(params_.counter, 1);
    return __shfl_sync(kWholeWarp, item, 0) + gridDim.x;
  }

  SUREKERN_DEVICE HopperWork describe(int number) const {
    const HopperPlan::Item item = params_.plan.item(number);
    const int heads = int(params_.problem.heads), index = item.flat_head / heads;
    const int first_query = item.query_tile * Tiles::kQueries;
    const Sequence sequence = params_.problem.sequence(index);
    return {index,
            item.flat_head - index * heads,
            first_query,
            ceil_div(int(sequence.visible_end(first_query, Tiles::kQueries)), Tiles::kKeys),
            int(sequence.queries) - first_query,
            int(sequence.key_end),
            int(lesser(sequence.first_query_end + first_query, sequence.key_end)),
            sequence.valid};
  }

  SUREKERN_DEVICE void send(const HopperWork& work, uint32_t use) {
    const uint32_t stage = shared_.q_ring.stage(use);
    shared_.q_ring.wait_until_empty(use);
    shared_.work[stage] = work;
    Barrier& full = shared_.q_ring.full(use);
    if (work.key_tiles > 0) {
      start_tile_load(shared_.q[stage], params_.q_map, work.index, work.head, work.first_query, full);
    } else {
      full.arrive();
    }
  }

  SUREKERN_DEVICE void load_keys(const HopperWork& work, int kv_head, int tile, uint32_t use) {
    if (!leads_) return;
    shared_.k_ring.wait_until_empty(use);
    start_tile_load(shared_.k[shared_.k_ring.stage(use)], params_.k_map, work.index, kv_head,
                    tile * Tiles::kKeys, shared_.k_ring.full(use));
  }

  /// TMA fills with zeros past the array's edge, but not past a sequence's. Those rows of V may be NaN, which
  /// a weight of 0 would not hide, so they are cleared before the consumers hear of the tile.
  SUREKERN_DEVICE void load_values(const HopperWork& work, int kv_head, int tile) {
    auto& values = shared_.v[shared_.v_ring.stage(use_)];
    Barrier& full = shared_.v_ring.full(use_);
    const int live_rows = work.key_end - tile * Tiles::kKeys;
    const bool is_edge = live_rows < Tiles::kKeys && work.key_end < int(params_.problem.k_length);
    if (leads_) {
      shared_.v_ring.wait_until_empty(use_);
      start_tile_load(values, params_.v_map, work.index, kv_head, tile * Tiles::kKeys,
                      is_edge ? shared_.edge_landed : full);
    }
    if (!is_edge) return;

    __syncwarp();  // the load has started, so the barrier is in the phase that the lanes wait for
    shared_.edge_landed.wait(edge_parity_);
    edge_parity_ ^= 1;
#pragma unroll 1
    for (int row = live_rows + threadIdx.x / 8; row < Tiles::kKeys; row += 4) {
#pragma unroll
      for (int panel = 0; panel < values.kPanels; ++panel) values.chunks[panel][row][threadIdx.x % 8] = {};
    }
    publish_to_async_units();
    __syncwarp();  // every lane's zeros are written
    if (leads_) full.arrive();
  }

  const HopperParams& params_;
  HopperShared<Tiles>& shared_;
  bool leads_;
  uint32_t use_ = 0;  // of the V ring, and of the K ring
  uint32_t edge_parity_ = 0;
};

/// One warpgroup.
template <class T, class Tiles>
class HopperConsumer {
 public:
  SUREKERN_DEVICE HopperConsumer(const AttentionProblem& problem, HopperShared<Tiles>& shared, int number)
      : problem_(problem), shared_(shared), number_(number) {}

  SUREKERN_DEVICE void run() {
    if (number_ == Tiles::kConsumers - 1) pass_turn();
    for (uint32_t q_use = 0;; ++q_use) {
      shared_.q_ring.wait_until_full(q_use);
      const HopperWork& work = shared_.work[shared_.q_ring.stage(q_use)];
      // Through a shuffle, the compiler knows that the warp agrees on it.
      const int key_tiles = __shfl_sync(kWholeWarp, work.key_tiles, 0);
      if (key_tiles < 0) break;

      Outputs outputs{};
      RunningSoftmax softmax(problem_.scale * kLog2E);
      if (key_tiles > 0) attend(work, key_tiles, shared_.q[shared_.q_ring.stage(q_use)], softmax, outputs);
      const HopperWork finished = work;
      __syncwarp();  // every lane has its copy
      release(shared_.q_ring, q_use);
      store(finished, softmax, outputs);
    }
    if (number_ == 0) wait_for_turn();  // leaves the barrier as it was found
  }

 private:
  using Scores = Accumulator<Tiles::kKeys>;
  using Outputs = Accumulator<Tiles::kHeadSize>;
  using Weights = Operand16<T, Tiles::kKeys>;

  // Warpgroups start their products in turn, so that one's softmax runs under the next one's products.
  SUREKERN_DEVICE void wait_for_turn() const { wait_at(1 + number_, 256); }
  SUREKERN_DEVICE void pass_turn() const {
    arrive_at(number_ + 1 == Tiles::kConsumers ? 1 : 2 + number_, 256);
  }

  static SUREKERN_DEVICE void release(Ring<Tiles::kStages>& ring, uint32_t use) {
    if (threadIdx.x % 32 == 0) ring.release(use);
  }

  SUREKERN_DEVICE void attend(const HopperWork& work, int key_tiles,
                              const Tile<Tiles::kQueries, Tiles::kHeadSize>& queries, RunningSoftmax& softmax,
                              Outputs& outputs) {
    const auto visible_end = [&](int row) {
      return lesser(work.key_end, work.first_query_end + 64 * number_ + row);
    };
    const int seen_by_all = __shfl_sync(kWholeWarp, visible_end(0), 0);
    Scores scores;
    Weights weights;

    const auto start_scores = [&](uint32_t use) {
      start_product_transposed<T>(scores, queries, 64 * number_, shared_.k[shared_.k_ring.stage(use)]);
    };
    const auto weigh_scores = [&](uint32_t use, int first_key) {
      scores.pin();
      release(shared_.k_ring, use);
      if (first_key + Tiles::kKeys > seen_by_all) {
        hide_scores(scores,
                    {visible_end(Scores::row(0)) - first_key, visible_end(Scores::row(1)) - first_key});
      }
      softmax.advance(scores);
    };
    const auto round_weights = [&] { weights = Weights::of([&](int i) { return scores.values[i]; }); };
    const auto start_outputs = [&] {
      shared_.v_ring.wait_until_full(use_);
      start_adding_product<T>(outputs, weights, shared_.v[shared_.v_ring.stage(use_)]);
    };
    const auto finish_outputs = [&] {
      wait_for_products<0>();
      outputs.pin();
      pin(weights);
      release(shared_.v_ring, use_++);
    };

    int first_key = (key_tiles - 1) * Tiles::kKeys;
    shared_.k_ring.wait_until_full(use_);
    wait_for_turn();
    start_scores(use_);
    pass_turn();
    wait_for_products<0>();
    weigh_scores(use_, first_key);
    round_weights();

    if (first_key > 0) shared_.k_ring.wait_until_full(use_ + 1);
#pragma unroll 1
    while ((first_key -= Tiles::kKeys) >= 0) {
      wait_for_turn();
      start_scores(use_ + 1);
      start_outputs();
      pass_turn();
      wait_for_products<1>();
      weigh_scores(use_ + 1, first_key);
      scores.pin();
      // Waiting here, not at the top, ends a basic block: ptxas would otherwise move the wait for the product
      // ahead of the exponentials that are meant to run under it.
      if (first_key > 0) shared_.k_ring.wait_until_full(use_ + 2);
      finish_outputs();
      softmax.rescale(outputs);
      round_weights();
    }
    start_outputs();
    finish_outputs();
  }

  /// Each warp passes its own 16 rows through shared memory, to write them in 16-byte pieces.
  SUREKERN_DEVICE void store(const HopperWork& work, const RunningSoftmax& softmax, const Outputs& outputs) {
    constexpr int kChunks = Tiles::kHeadSize / 8;
    const int lane = threadIdx.x % 32, rows = int(problem_.q_length) - work.first_query;
    const int warp_row = 64 * number_ + threadIdx.x % 128 / 32 * 16;
    float sums[2], inverses[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 64 * number_ + Outputs::row(half);
      const float total = softmax.sum(half);
      sums[half] = !work.valid ? kNaN : row < work.queries ? total : 0.0f;
      inverses[half] = fast_reciprocal(sums[half]);
      if (problem_.lse && lane % 4 == 0 && row < rows) {
        *problem_.lse.at<float>(work.index, work.first_query + row, work.head) =
            sums[half] == 0 ? -kInfinity : fmaf(softmax.highest(half), problem_.scale, __logf(sums[half]));
      }
    }
    auto rounded = Operand16<T, Tiles::kHeadSize>::of(
        [&](int i) { return outputs.values[i] * inverses[Outputs::half_of(i)]; });
#pragma unroll
    for (int word = 0; word < rounded.kWords; ++word) {
      if (sums[Outputs::half_of(2 * word)] == 0) rounded.words[word] = 0;
    }
    store_rows<T>(shared_.out, warp_row, rounded);
    __syncwarp();  // the warp's rows are whole

    const int first_row = warp_row + lane / kChunks, chunk = lane % kChunks;
    T* out = problem_.out.at<T>(work.index, work.first_query + first_row, work.head) + 8 * chunk;
#pragma unroll
    for (int step = 0; step < 16; step += 32 / kChunks) {
      if (first_row + step < rows && 8 * chunk < problem_.value_size) {
        *reinterpret_cast<uint4*>(out + step * problem_.out.strides[1]) =
            shared_.out.chunk(first_row + step, chunk);
      }
    }
    __syncwarp();  // they have been read before the next tile's are written
  }

  const AttentionProblem& problem_;
  HopperShared<Tiles>& shared_;
  int number_;
  uint32_t use_ = 0;  // of the V ring, and of the K ring
};

/// For any target but sm_90a this kernel is empty. Its launch bound of one thread tells the host so.
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr bool kBuildsHopper = false;
#else
inline constexpr bool kBuildsHopper = true;
#endif

template <class T, class Tiles>
__global__ void __launch_bounds__(kBuildsHopper ? Tiles::kThreads : 1, 1)
    attention_hopper_kernel([[maybe_unused]] const __grid_constant__ HopperParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ unsigned char hopper_memory[];
  auto& shared =
      *reinterpret_cast<HopperShared<Tiles>*>(hopper_memory + (0 - shared_address(hopper_memory)) % 1024);
  if (threadIdx.x == 0) {
    constexpr int kConsumerWarps = 4 * Tiles::kConsumers;
    shared.q_ring.init(kConsumerWarps);
    shared.k_ring.init(kConsumerWarps);
    shared.v_ring.init(kConsumerWarps);
    shared.edge_landed.init(1);
    publish_to_async_units();
  }
  __syncthreads();  // the barriers exist
  wait_for_earlier_kernels();

  const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    give_up_registers<Tiles::kProducerRegisters>();
    if (threadIdx.x < 32) HopperProducer<Tiles>(params, shared).run();
  } else {
    take_registers<Tiles::kConsumerRegisters>();
    HopperConsumer<T, Tiles>(params.problem, shared, warpgroup - 1).run();
  }
#endif
}

}  // namespace surekern::detail
