// The chunked kernel: a block walks an item's chunks on the tensor cores, and its states never leave
// registers.
//
// With one barrier a round, three chunks are in the works:
//
//   chunk i + 2 or i + 3    the producers copy it, and find its decays
//   chunk i + 1             they find the matrices over its pairs of tokens
//   chunk i                 each consumer finds its channels' outputs, and advances their state
//
// The producers are four more warps, or where two blocks share a multiprocessor, the consumers themselves.
#pragma once

#include "surekern/cuda/pipeline.cuh"
#include "surekern/scan/chunked/consumer.cuh"
#include "surekern/scan/chunked/producer.cuh"
#include "surekern/scan/delta/chunk.cuh"
#include "surekern/scan/selective/chunk.cuh"

namespace surekern::detail::scan {

template <class Chunk>
inline constexpr int kConsumerWarps = Chunk::kChannels / (Chunk::kSlices * kSliceChannels);
template <class Chunk>
inline constexpr int kChunkedThreads =
    32 * (kConsumerWarps<Chunk> + (Chunk::kSpecialisesWarps ? kProducerWarps : 0));

/// For a role that a warp does not have.
struct Idle {
  template <class... Arguments>
  SUREKERN_DEVICE Idle(const Arguments&...) {}
};

template <class Chunk, bool kProduces, bool kConsumes>
SUREKERN_DEVICE void walk_chunks(const ScanParams& params, const ChunkedPlan& plan,
                                 ChunkedShared<Chunk>& shared) {
  std::conditional_t<kProduces, ChunkProducer<Chunk>, Idle> producer(params, plan, shared);
  std::conditional_t<kConsumes, ChunkConsumer<Chunk>, Idle> consumer(params, plan, shared);
  Round round{1 - plan.stages, 1, 0, 2};
  const auto walk = [&](auto has_more, auto consume) {
#pragma unroll 1
    for (; has_more(); round.advance(plan.stages)) {
      if constexpr (kProduces) producer.finish_next();
      wait_apart_at(1, kChunkedThreads<Chunk>);
      if constexpr (kProduces) producer.produce(round);
      consume();
    }
  };
  bool has_channels = false;
  if constexpr (kConsumes) has_channels = consumer.has_channels();
  walk([&] { return round.chunk < (has_channels ? 0 : shared.work.chunks); }, [] {});
  if constexpr (kConsumes) {
    if (has_channels) {
      consumer.wait_for_state();
      walk([&] { return round.chunk < shared.work.chunks; }, [&] { consumer.consume(round); });
      consumer.store_state();
    }
  }
  if constexpr (kProduces) producer.store_step_sums();
}

template <class Chunk>
__global__ void __launch_bounds__(kChunkedThreads<Chunk>, Chunk::kSpecialisesWarps ? 1 : 2)
    chunked_scan_kernel(const __grid_constant__ ScanParams params, const __grid_constant__ ChunkedPlan plan) {
  constexpr int kThreads = kChunkedThreads<Chunk>;
  auto& shared = aligned_shared<ChunkedShared<Chunk>>();
  const ChunkedWork& work = shared.work;
  wait_for_earlier_kernels();
  if (!__syncthreads_or(threadIdx.x == 0 && shared.work.find(params, plan))) return;
  if (work.is_blank) {
    if (Chunk::kWalk != Walk::scan) return;
    const int first_channel = work.first_head * params.problem.head_size + work.first_column;
    return work.fill_outputs(params.problem, first_channel, work.heads * work.columns, kThreads);
  }

  if constexpr (!Chunk::kSpecialisesWarps) {
    walk_chunks<Chunk, true, true>(params, plan, shared);
  } else if (uniform(threadIdx.x / 32) < kConsumerWarps<Chunk>) {
    walk_chunks<Chunk, false, true>(params, plan, shared);
  } else {
    walk_chunks<Chunk, true, false>(params, plan, shared);
  }
}

template <class Chunk>
Status launch_variant(const ScanParams& params, ChunkedPlan plan, const GpuFacts& gpu, Cuda cuda) {
  using Shared = ChunkedShared<Chunk>;
  static_assert(Shared::bytes(kFewestStages) <= kLeastSharedBytes);
  plan.stages = chunked_stages(gpu, Chunk::kSpecialisesWarps ? 1 : 2, Shared::bytes);
  return launch<chunked_scan_kernel<Chunk>>({plan.blocks, kChunkedThreads<Chunk>, Shared::bytes(plan.stages)},
                                            cuda, params, plan);
}

template <template <class, int, Walk> class Chunk, class T, Walk kWalk = Walk::scan>
Status launch_chunked(const ScanParams& params, Cuda cuda) {
  return dispatch_chunked_size(params.problem.state_size, [&](auto entries) -> Status {
    using Variants = Chunk<T, decltype(entries)::value, kWalk>;
    KernelFacts facts;
    SUREKERN_TRY(kernel_facts<chunked_scan_kernel<typename Variants::Crowded>>(facts));
    const ChunkedPlan plan = plan_chunked(params, facts.gpu);
    return plan.are_alone ? launch_variant<typename Variants::Alone>(params, plan, facts.gpu, cuda)
                          : launch_variant<typename Variants::Crowded>(params, plan, facts.gpu, cuda);
  });
}

}  // namespace surekern::detail::scan
