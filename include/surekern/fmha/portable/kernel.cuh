// The attention kernel for every GPU from sm_80 on, on mma.sync: 16-bit types, head sizes up to 256.
//
// A block takes one tile of queries, and each warp owns 16 or 32 of them. V loads under the scores' product,
// and the next K under the softmax and the output's, as in the FlashAttention-2 paper (Dao, 2023).
#pragma once

#include "surekern/cuda/tile_products.cuh"
#include "surekern/fmha/cache_tile.cuh"
#include "surekern/fmha/epilogue.cuh"
#include "surekern/fmha/portable/tuning.h"
#include "surekern/fmha/scores.cuh"
#include "surekern/fmha/softmax.cuh"

namespace surekern::detail::fmha {

template <class Tiles>
struct PortableShared {
  SwizzledTile<Tiles::kQueries, Tiles::kHeadSize> q;
  SwizzledTile<Tiles::kKeys, Tiles::kHeadSize> k;
  SwizzledTile<Tiles::kKeys, Tiles::kValueSize> v;
  QueryTile work;
};

template <class T, class Tiles>
class PortableBlock {
 public:
  SUREKERN_DEVICE PortableBlock(const TensorCoreParams& params, PortableShared<Tiles>& shared)
      : params_(params), problem_(params.problem), shared_(shared), work_(shared.work) {}

  SUREKERN_DEVICE void run() {
    int first_key = work_.last_tile_key;
    start_load(shared_.q, DenseRows<T>(problem_.q, work_.index, work_.head), params_.wide.q, work_.first_row,
               {0, work_.queries, problem_.head_size});
    start_keys(first_key);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) outputs_[block].clear();
    const KeyRuns<T, Tiles> key_runs(work_);
    typename Runs::Memory runs[kBlocks];
    const Runs earlier_runs[] = {Runs(runs[0]), Runs(runs[kBlocks - 1])};
#pragma unroll 1
    for (int tiles_left = work_.key_tiles; tiles_left > 0; --tiles_left, first_key -= Tiles::kKeys) {
      finish_copies();
      __syncthreads();  // K is whole, and the last V has been read
      start_values(first_key);
      Scores scores[kBlocks];
      multiply_transposed<T, kBlocks>(scores, shared_.q, first_row(0), shared_.k);
      finish_copies();
      __syncthreads();  // V is whole, and K has been read
      if (tiles_left > 1) start_keys(first_key - Tiles::kKeys);

      const Interval<int> open = work_.visible_to_all(first_row(0), 16 * kBlocks);
      Weights weights[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        finish_scores<Tiles::kOptions>(scores[block], params_, work_, first_row(block), first_key, open);
        softmax_[block].weigh(scores[block], params_.softmax_unit(), weights[block]).apply(outputs_[block]);
      }
      add_tile_product<T, kBlocks>(outputs_, weights, shared_.v);
      if (tiles_left == 1 || !key_runs.starts_at(tiles_left - 2)) continue;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        softmax_[block].lead(earlier_runs[block], params_.softmax_unit());
        earlier_runs[block].take(outputs_[block], key_runs.is_in_first(tiles_left - 1));
      }
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (key_runs.are_several()) {
        softmax_[block].lead(earlier_runs[block], params_.softmax_unit());
        earlier_runs[block].give_back(outputs_[block]);
      }
      const RowEnds ends(softmax_[block], params_.softmax_unit(), params_, work_);
      store_results<T, Tiles::kOptions>(params_, work_, first_row(block), ends, outputs_[block]);
    }
  }

 private:
  static constexpr int kBlocks = Tiles::kRowBlocks;
  static_assert(kBlocks <= 2);
  using Runs = EarlierRuns<Accumulator<Tiles::kValueSize>>;
  using Scores = Accumulator<Tiles::kKeys>;
  using Weights = Operand16<T, Tiles::kKeys>;

  static SUREKERN_DEVICE int first_row(int block) { return 16 * (threadIdx.x / 32 * kBlocks + block); }

  template <class Tile, class Source>
  static SUREKERN_DEVICE void start_load(Tile& tile, const Source& source, bool is_wide, int first,
                                         TileExtent extent) {
    if (!Tiles::kOptions || is_wide) {
      start_copying_rows<Tiles::kThreads, true>(tile, source, first, extent, fresh_thread_number());
    } else {
      gather_rows<Tiles::kThreads, T>(tile, source, first, extent, fresh_thread_number());
    }
  }

  template <class Tile>
  SUREKERN_DEVICE void start_cache_load(Tile& tile, const Strided<4>& cache, bool is_wide, int first_key,
                                        int size) {
    const TileExtent extent = work_.key_extent(first_key, size);
    if (Tiles::kOptions && problem_.pages) {
      dispatch_stored<T>(cache.dtype, [&](auto stored) {
        const auto rows =
            problem_.rows_of<typename decltype(stored)::type>(cache, work_.index, work_.kv_head);
        start_filling<T, Tiles::kThreads>(tile, rows, is_wide, first_key, extent, fresh_thread_number());
      });
      if (is_wide && problem_.is_quantised()) {
        finish_copies();
        widen_filled<T, Tiles::kThreads>(tile, fresh_thread_number());
      }
    } else {
      start_load(tile, DenseRows<T>(cache, work_.index, work_.kv_head), is_wide, first_key, extent);
    }
  }

  SUREKERN_DEVICE void start_keys(int first_key) {
    start_cache_load(shared_.k, problem_.k, params_.wide.k, first_key, problem_.head_size);
  }
  SUREKERN_DEVICE void start_values(int first_key) {
    start_cache_load(shared_.v, problem_.v, params_.wide.v, first_key, problem_.value_size);
  }

  const TensorCoreParams& params_;
  const AttentionProblem& problem_;
  PortableShared<Tiles>& shared_;
  const QueryTile& work_;
  Accumulator<Tiles::kValueSize> outputs_[kBlocks];
  OnlineSoftmax softmax_[kBlocks];
};

template <class T, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kResidentBlocks)
    attention_portable_kernel(const __grid_constant__ TensorCoreParams params) {
  alignas(1024) extern __shared__ unsigned char portable_memory[];
  auto& shared = *reinterpret_cast<PortableShared<Tiles>*>(portable_memory);
  wait_for_earlier_kernels();
  if (Tiles::kOptions && int(blockIdx.x) >= params.items().items) return;
  if (threadIdx.x < 32) {
    const QueryTile work = describe_item<Tiles>(params, blockIdx.x);
    if (threadIdx.x == 0) shared.work = work;
  }
  __syncthreads();  // the work is known
  if (shared.work.key_tiles == 0) {
    constexpr int kWarpRows = 16 * Tiles::kRowBlocks;
    const int first = threadIdx.x / 32 * kWarpRows;
    store_blank<T>(params, shared.work, first, first + kWarpRows);
  } else {
    PortableBlock<T, Tiles>(params, shared).run();
  }
}

template <class T, class Tiles>
Status launch_portable_tiles(const AttentionProblem& problem, TileWorkspace workspace, const GpuFacts& gpu,
                             Cuda cuda) {
  TensorCoreParams params{
      problem, order_items(problem, Tiles::kQueries, gpu), {}, chunk_access(problem), folds_unit(problem)};
  SUREKERN_TRY(fill_workspace(params.problem, workspace, Tiles::kQueries, false, cuda, params.scratch));
  return launch<attention_portable_kernel<T, Tiles>>(
      {params.order.items, Tiles::kThreads, sizeof(PortableShared<Tiles>)}, cuda, params);
}

template <class T>
Status launch_portable(const AttentionProblem& problem, TileWorkspace workspace, const GpuFacts& gpu,
                       Cuda cuda) {
  return dispatch_portable_tiles(problem, [&](auto tiles) {
    return launch_portable_tiles<T, typename decltype(tiles)::type>(problem, workspace, gpu, cuda);
  });
}

}  // namespace surekern::detail::fmha
