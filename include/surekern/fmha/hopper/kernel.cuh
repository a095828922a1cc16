// The attention kernel for Hopper: 16-bit types, head sizes up to 256.
//
// One block stays on each multiprocessor and works through tiles of queries. One warp chooses them, three
// load Q, K and V by TMA, and two or three warpgroups multiply. The design follows the FlashAttention-3 paper
// (Shah et al., 2024).
#pragma once

#include "surekern/fmha/hopper/consumer.cuh"
#include "surekern/fmha/hopper/loaders.cuh"

namespace surekern::detail::fmha {

template <class T, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, 1)
    attention_hopper_kernel([[maybe_unused]] const __grid_constant__ HopperParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& shared = aligned_shared<HopperShared<Tiles>>();
  if (threadIdx.x == 0) shared.init(Tiles::kOptions && params.loading != CacheLoading::mapped ? 2 : 1);
  if (threadIdx.x == 32 && !Tiles::kOptions) {
    prefetch_tensor_map(params.q_map);
    prefetch_tensor_map(params.k_map);
    prefetch_tensor_map(params.v_map);
  }
  __syncthreads();  // the barriers exist
  wait_for_earlier_kernels();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    give_up_registers<Tiles::kProducerRegisters>();
    HopperLoader<T, Tiles>(params, shared).run(warp);
  } else {
    take_registers<Tiles::kConsumerRegisters>();
    typename HopperConsumer<T, Tiles>::Runs::Memory runs;
    HopperConsumer<T, Tiles>(params, shared, warp / 4 - 1, runs).run();
  }
#endif
}

template <class T, class Tiles>
Status launch_hopper_tiles(const AttentionProblem& problem, TileWorkspace workspace, const GpuFacts& gpu,
                           Cuda cuda) {
  const WideAccess wide = hopper_access(problem);
  const ItemOrder order = order_items(problem, Tiles::kQueries, gpu);
  const CacheLoading loading = !wide.k || !wide.v       ? CacheLoading::copied
                               : problem.is_quantised() ? CacheLoading::widened
                                                        : CacheLoading::mapped;
  const int warp_keys = loading == CacheLoading::mapped ? Tiles::kKeys : Tiles::kKeys / 2;
  HopperParams params{{},
                      {},
                      {},
                      {problem, order, {}, wide, folds_unit(problem)},
                      CapSeries(problem),
                      int(std::gcd<int64_t>(problem.pages.page_size, warp_keys)),
                      chunk_access(problem),
                      loading};
  if (wide.q) {
    SUREKERN_TRY(make_tensor_map(params.q_map, problem.q,
                                 {problem.batch, problem.q_length, problem.heads, problem.head_size}, 64));
  }
  if (loading != CacheLoading::copied) {
    SUREKERN_TRY(
        make_tensor_map(params.k_map, problem.k, cache_shape(problem, problem.head_size), params.piece_keys));
    SUREKERN_TRY(make_tensor_map(params.v_map, problem.v, cache_shape(problem, problem.value_size),
                                 params.piece_keys));
  }
  const int blocks = lesser(order.items, gpu.multiprocessors);
  SUREKERN_TRY(fill_workspace(params.common.problem, workspace, Tiles::kQueries, order.items > blocks, cuda,
                              params.common.scratch));
  return launch<attention_hopper_kernel<T, Tiles>>(
      {blocks, Tiles::kThreads, aligned_shared_bytes<HopperShared<Tiles>>()}, cuda, params);
}

template <class T>
Status launch_hopper(const AttentionProblem& problem, TileWorkspace workspace, const GpuFacts& gpu,
                     Cuda cuda) {
  return dispatch_hopper_tiles(problem, [&](auto tiles) {
    return launch_hopper_tiles<T, typename decltype(tiles)::type>(problem, workspace, gpu, cuda);
  });
}

}  // namespace surekern::detail::fmha
