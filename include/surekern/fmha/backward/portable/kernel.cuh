// The passes for every GPU from sm_80 on, on mma.sync: 16-bit types, head sizes up to 256, any layout.
//
// A block takes one band. Its loads run under the products of the other blocks on its multiprocessor.
#pragma once

#include "surekern/cuda/tile_products.cuh"
#include "surekern/fmha/backward/portable/tuning.h"
#include "surekern/fmha/backward/warp.cuh"

namespace surekern::detail::fmha {

inline constexpr int kPortablePassThreads = 2 * kPortableOwnRows;

template <class Tiles>
struct PortablePassShared {
  SwizzledTile<Tiles::kRows, Tiles::kSize> own[2];
  SwizzledTile<Tiles::kOthers, Tiles::kSize> others[2];
  StepTerms<Tiles::kOthers> terms;
  Band<int> band;
};

/// Starts to fill a pair of tiles from row `first` on. Rows outside `rows` become 0.
template <class T, class Tile>
SUREKERN_DEVICE void start_loading_pair(Tile (&tiles)[2], const PassParams& params, bool of_keys, int index,
                                        int head, int first, Interval<int> rows) {
#pragma unroll 1
  for (int member = 0; member < 2; ++member) {
    const DenseRows<T> source(params.problem.pair(of_keys, member), index, head);
    const TileExtent extent{rows.begin - first, rows.end - first, params.problem.size(member)};
    if (params.access.reads[of_keys][member]) {
      start_copying_rows<kPortablePassThreads, false>(tiles[member], source, first, extent, threadIdx.x);
    } else {
      gather_rows<kPortablePassThreads, T>(tiles[member], source, first, extent, threadIdx.x);
    }
  }
}

template <class T, class Tiles>
__global__ void __launch_bounds__(kPortablePassThreads, 2)
    attention_portable_pass_kernel(const __grid_constant__ PassParams params) {
  constexpr bool kOwnsKeys = Tiles::kOwnsKeys;
  alignas(1024) extern __shared__ unsigned char portable_memory[];
  auto& shared = *reinterpret_cast<PortablePassShared<Tiles>*>(portable_memory);
  wait_for_earlier_kernels();
  if (threadIdx.x < 32) {
    const Band<int> described = describe_band<Tiles>(params, blockIdx.x);
    if (threadIdx.x == 0) shared.band = described;
  }
  __syncthreads();  // the band is known
  const Band<int>& band = shared.band;
  if (band.rows == 0) return;

  Steps<Tiles> step(band.met, band.heads);
  if (step.any_left()) {
    start_loading_pair<T>(shared.own, params, kOwnsKeys, band.index, kOwnsKeys ? band.kv_head : band.head,
                          band.first_row, band.live.shifted(band.first_row));
  }
  typename GradientWarp<T, Tiles>::RunsMemory runs;
  const int first_row = threadIdx.x / 32 * 16;
  GradientWarp<T, Tiles> warp(params, band, first_row, runs);
#pragma unroll 1
  for (; step.any_left(); step.advance()) {
    start_loading_pair<T>(shared.others, params, !kOwnsKeys, band.index,
                          kOwnsKeys ? band.head + step.head : band.kv_head, step.first_other, band.met);
    if (kOwnsKeys && threadIdx.x < Tiles::kOthers)
      shared.terms.set(threadIdx.x, load_terms(params.problem, band, step, threadIdx.x));
    finish_copies();
    __syncthreads();  // the tiles and the terms are whole
    Accumulator<Tiles::kOthers> scores, dp;
    multiply_transposed<T, 1>(&scores, shared.own[0], first_row, shared.others[0]);
    if constexpr (Tiles::kFindsDqOrDk)
      multiply_transposed<T, 1>(&dp, shared.own[1], first_row, shared.others[1]);
    warp.weigh(scores, dp, step, shared.terms);
    const auto weights = warp.rounded(scores);
    if constexpr (Tiles::kFindsDqOrDk) {
      const auto ds = warp.score_gradients(scores, weights, dp, shared.terms);
      add_tile_product<T, 1>(&warp.dq_or_dk, &ds, shared.others[0]);
    }
    if constexpr (Tiles::kFindsDv) add_tile_product<T, 1>(&warp.dv, &weights, shared.others[1]);
    __syncthreads();  // and have been read
    warp.end_step();
  }
  warp.template store<true>();
}

template <class T>
Status launch_portable_passes(const GradientProblem& problem, const Strided<3>& spans, const GpuFacts& gpu,
                              Cuda cuda) {
  return for_each_portable_pass(problem, [&](auto tiles) -> Status {
    using Tiles = typename decltype(tiles)::type;
    constexpr auto kKernel = attention_portable_pass_kernel<T, Tiles>;
    const PassParams params{problem, order_bands(problem, Tiles::kOwnsKeys, Tiles::kRows, gpu), spans,
                            gradient_access(problem)};
    return launch<kKernel>({params.order.items(), kPortablePassThreads, sizeof(PortablePassShared<Tiles>)},
                           cuda, params);
  });
}

}  // namespace surekern::detail::fmha
