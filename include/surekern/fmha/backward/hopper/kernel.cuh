// The passes for Hopper: 16-bit types, head sizes up to 256, arrays that TMA can load.
//
// One block stays on each multiprocessor and works through bands. One warp chooses them and loads their own
// tiles, two load the other pair's, and two warpgroups of 64 rows each multiply.
#pragma once

#include "surekern/cuda/tma.cuh"
#include "surekern/cuda/wgmma.cuh"
#include "surekern/fmha/backward/hopper/tuning.h"
#include "surekern/fmha/backward/warp.cuh"

namespace surekern::detail::fmha {

inline constexpr int kPassConsumers = kHopperOwnRows / 64, kHopperPassThreads = 128 * (1 + kPassConsumers);
inline constexpr int kStreamingThreads = 64;

struct HopperPassParams {
  CUtensorMap own_maps[2], other_maps[2];
  PassParams common;
  /// Hands out the bands after each block's first.
  int* counter;
};

template <class Tiles>
struct HopperPassShared {
  static constexpr int kBandStages = 4;

  SwizzledTile<64, Tiles::kSize> own[Tiles::kOwnStages][kPassConsumers][2];
  SwizzledTile<Tiles::kOthers, Tiles::kSize> others[Tiles::kStages][2];
  StepTerms<Tiles::kOthers> terms[Tiles::kStages];
  Band<int> bands[kBandStages];  ///< One without rows ends the block's work.
  Ring<Tiles::kOwnStages> own_rings[kPassConsumers];
  Ring<Tiles::kStages> other_ring;
  Ring<kBandStages> band_ring;

  /// By one thread. A step is full when its tiles have landed and each streaming thread has done its part.
  /// Tiles are released by one lane of each warp, and a band or terms by every thread that reads them:
  /// racecheck does not always follow an arrival that one lane makes for its warp.
  SUREKERN_DEVICE void init() {
    for (auto& ring : own_rings) ring.init(1, 4);
    other_ring.init(1 + kStreamingThreads, (Tiles::kOwnsKeys ? 128 : 4) * kPassConsumers);
    band_ring.init(1, 128 * kPassConsumers + kStreamingThreads);
    publish_to_async_units();
  }

  template <class Body>
  SUREKERN_DEVICE void for_each_band(Body body) {
    for (Cursor<kBandStages> cursor;; cursor.advance()) {
      band_ring.wait_until_full(cursor);
      if (uniform(bands[cursor.stage].rows) == 0) return;
      body(bands[cursor.stage]);
      band_ring.release(cursor);
    }
  }
};

/// By one thread.
template <class Tile>
SUREKERN_DEVICE void start_pair_load(Tile (&tiles)[2], const CUtensorMap (&maps)[2], TileCorner corner,
                                     Barrier& full) {
  full.arrive_expecting(sizeof tiles);
#pragma unroll
  for (int member = 0; member < 2; ++member) start_piece_load(tiles[member], 0, maps[member], corner, full);
}

/// The life of one warp. What an own tile holds beyond its live rows reaches only those rows' sums.
template <class Tiles>
SUREKERN_DEVICE void schedule_bands(const HopperPassParams& params, HopperPassShared<Tiles>& shared) {
  const bool leads = threadIdx.x % 32 == 0;
  Cursor<HopperPassShared<Tiles>::kBandStages> band_cursor;
  Cursor<Tiles::kOwnStages> own_cursor;
  const auto publish = [&](const Band<int>& band) {
    Barrier& full = shared.band_ring.claim(band_cursor);
    if (leads) {
      shared.bands[band_cursor.stage] = band;
      full.arrive();
    }
    band_cursor.advance();
  };
  for (int item = blockIdx.x; item < params.common.order.items();
       item = uniform(leads ? atomicAdd(params.counter, 1) : 0) + gridDim.x) {
    const Band<int> band = describe_band<Tiles>(params.common, item);
    if (band.rows == 0) continue;
    publish(band);
    if (band.met.empty()) continue;
    const auto corner = [&](int consumer) {
      return TileCorner{band.index, band.first_row + 64 * consumer,
                        Tiles::kOwnsKeys ? band.kv_head : band.head};
    };
    // With one stage, a load starts only just before it is needed.
    if (const int lane = threadIdx.x % 32; Tiles::kOwnStages == 1 && lane < 2 * kPassConsumers)
      prefetch_tile<SwizzledTile<64, Tiles::kSize>>(params.own_maps[lane % 2], corner(lane / 2));
#pragma unroll 1
    for (int consumer = 0; consumer < kPassConsumers; ++consumer) {
      Barrier& full = shared.own_rings[consumer].claim(own_cursor);
      if (leads)
        start_pair_load(shared.own[own_cursor.stage][consumer], params.own_maps, corner(consumer), full);
    }
    own_cursor.advance();
  }
  publish({});
}

/// The life of two warps. TMA fills with zeros past the array's edge, but not past a sequence's. Those rows
/// may be NaN, which a weight of 0 would not hide, so the warps copy such tiles themselves.
template <class T, class Tiles>
SUREKERN_DEVICE void stream_others(const HopperPassParams& params, HopperPassShared<Tiles>& shared) {
  constexpr bool kOwnsKeys = Tiles::kOwnsKeys;
  constexpr int kTerms = kOwnsKeys ? ceil_div(Tiles::kOthers, kStreamingThreads) : 0;
  const GradientProblem& problem = params.common.problem;
  const int thread = threadIdx.x % kStreamingThreads;
  Cursor<Tiles::kStages> cursor;
  shared.for_each_band([&](const Band<int>& band) {
#pragma unroll 1
    for (Steps<Tiles> step(band.met, band.heads); step.any_left(); step.advance(), cursor.advance()) {
      RowTerms terms[kTerms + 1];
#pragma unroll
      for (int i = 0; i < kTerms; ++i)
        terms[i] = load_terms(problem, band, step, thread + i * kStreamingThreads);
      const TileCorner corner{band.index, step.first_other, kOwnsKeys ? band.head + step.head : band.kv_head};
      const bool has_stray_rows =
          band.others.end < lesser(corner.row + Tiles::kOthers, int(problem.length(!kOwnsKeys)));
      Barrier& full = shared.other_ring.claim(cursor);
      auto& tiles = shared.others[cursor.stage];
      if (!has_stray_rows && thread == 0) start_pair_load(tiles, params.other_maps, corner, full);
#pragma unroll
      for (int i = 0; i < kTerms; ++i) {
        const int query = thread + i * kStreamingThreads;
        if (query < Tiles::kOthers) shared.terms[cursor.stage].set(query, terms[i]);
      }
      if (has_stray_rows) {
#pragma unroll 1
        for (int member = 0; member < 2; ++member) {
          start_copying_rows<kStreamingThreads, false>(
              tiles[member], DenseRows<T>(problem.pair(!kOwnsKeys, member), corner.index, corner.head),
              corner.row, {0, band.others.end - corner.row, problem.size(member)}, thread);
        }
        finish_copies();
        publish_to_async_units();
        if (thread == 0) full.arrive();  // in TMA's place
      }
      full.arrive();
    }
  });
}

/// The life of one warpgroup.
template <class T, class Tiles>
SUREKERN_DEVICE void multiply_bands(const PassParams& params, HopperPassShared<Tiles>& shared, int consumer) {
  using Warp = GradientWarp<T, Tiles>;
  const int first_row = uniform(64 * consumer + int(threadIdx.x) % 128 / 32 * 16);
  Cursor<Tiles::kOwnStages> own_cursor;
  Cursor<Tiles::kStages> cursor;
  const Turns<Tiles::kTakesTurns ? kPassConsumers : 1> turns(consumer);
  typename Warp::RunsMemory runs;
  shared.for_each_band([&](const Band<int>& band) {
    Warp warp(params, band, first_row, runs);
    auto& own = shared.own[own_cursor.stage][consumer];
    Steps<Tiles> step(uniform(band.met), uniform(band.heads));
    if (step.any_left()) shared.own_rings[consumer].wait_until_full(own_cursor);
#pragma unroll 1
    while (step.any_left()) {
      auto& others = shared.others[cursor.stage];
      const auto& terms = shared.terms[cursor.stage];
      typename Warp::Scores scores, dp;
      typename Warp::Operand weights, ds;
      shared.other_ring.wait_until_full(cursor);
      turns.wait();
      start_product_transposed<T>(scores, own[0], others[0]);
      if constexpr (Tiles::kFindsDqOrDk) start_product_transposed<T>(dp, own[1], others[1]);
      turns.pass();
      wait_for_products<Tiles::kFindsDqOrDk && !Tiles::kOptions>();
      pin(scores);
      if constexpr (Tiles::kFindsDqOrDk && Tiles::kOptions) pin(dp);
      warp.weigh(scores, dp, step, terms);
      if constexpr (Tiles::kFindsDv) weights = warp.rounded(scores);
      if constexpr (Tiles::kFindsDqOrDk) {
        if constexpr (Tiles::kFindsDv) pin(weights);  // found under the second product
        wait_for_products<0>();
        pin(dp);
        ds = warp.score_gradients(scores, weights, dp, terms);
        start_product<T>(warp.dq_or_dk, ds, others[0], true);
      }
      if constexpr (Tiles::kFindsDv) start_product<T>(warp.dv, weights, others[1], true);
      step.advance();
      if (!step.any_left()) shared.own_rings[consumer].release_for_warp(own_cursor);
      wait_for_products<0>();
      if constexpr (Tiles::kFindsDv) pin(warp.dv), pin(weights);
      if constexpr (Tiles::kFindsDqOrDk) pin(warp.dq_or_dk), pin(ds);
      if (Tiles::kOwnsKeys || threadIdx.x % 32 == 0) shared.other_ring.release(cursor);
      cursor.advance();
      warp.end_step();
    }
    warp.template store<false>();
  });
  turns.finish();
}

template <class T, class Tiles>
__global__ void __launch_bounds__(kHopperPassThreads, 1)
    attention_hopper_pass_kernel([[maybe_unused]] const __grid_constant__ HopperPassParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& shared = aligned_shared<HopperPassShared<Tiles>>();
  if (threadIdx.x == 0) shared.init();
  __syncthreads();  // the barriers exist
  wait_for_earlier_kernels();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    give_up_registers<40>();
    if (warp == 0) {
      schedule_bands(params, shared);
    } else if (warp >= 2) {
      stream_others<T>(params, shared);
    }
  } else {
    take_registers<232>();
    multiply_bands<T>(params.common, shared, warp / 4 - 1);
  }
#endif
}

/// `counters` are zeros.
template <class T>
Status launch_hopper_passes(const GradientProblem& problem, const Strided<3>& spans, int* counters,
                            const GpuFacts& gpu, Cuda cuda) {
  return for_each_hopper_pass(problem, [&](auto tiles) -> Status {
    using Tiles = typename decltype(tiles)::type;
    constexpr auto kKernel = attention_hopper_pass_kernel<T, Tiles>;
    HopperPassParams params{{},
                            {},
                            {problem, order_bands(problem, Tiles::kOwnsKeys, Tiles::kRows, gpu), spans, {}},
                            counters + int(Tiles::kPass)};
    for (int member = 0; member < 2; ++member) {
      const auto describe = [&](CUtensorMap& map, bool of_keys, int rows) {
        const Dims shape{problem.batch, problem.length(of_keys), problem.head_count(of_keys),
                         problem.size(member)};
        return make_tensor_map(map, problem.pair(of_keys, member), shape, rows);
      };
      SUREKERN_TRY(describe(params.own_maps[member], Tiles::kOwnsKeys, 64));
      SUREKERN_TRY(describe(params.other_maps[member], !Tiles::kOwnsKeys, Tiles::kOthers));
    }
    const int blocks = lesser(params.common.order.items(), gpu.multiprocessors);
    return launch<kKernel>({blocks, kHopperPassThreads, aligned_shared_bytes<HopperPassShared<Tiles>>()},
                           cuda, params);
  });
}

}  // namespace surekern::detail::fmha
