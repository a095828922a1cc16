// append_kv on a GPU: a block takes a few tokens of one sequence.
#pragma once

#include "surekern/cuda/bad_offsets.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/fmha/append/args.h"

namespace surekern::detail::fmha {

inline constexpr int kAppendThreads = 256;

/// By a whole block. Each access is `kCount` elements. The keys and any values get equal shares of it.
template <class T, class Stored, int kCount>
SUREKERN_DEVICE void append_tile(const AppendProblem& problem, int64_t tile, int tile_rows) {
  const Packing::Place place = problem.place(tile, tile_rows);
  if (place.number == problem.batch) return;
  const AppendProblem::Tokens tokens = problem.tokens(place.number);
  const int64_t first = place.tile * tile_rows,
                count = lesser<int64_t>(tokens.keys.end - tokens.keys.begin - first, tile_rows);
  if (first < 0 || count <= 0) return;
  // A sequence with a bad page stores nothing, so each of its blocks looks at them all.
  if (__syncthreads_or(problem.pages.find_bad_entry(tokens.index, tokens.keys, threadIdx.x, kAppendThreads) >=
                       0))
    return;

  const int threads = kAppendThreads >> (problem.arrays() - 1), which = int(threadIdx.x) >= threads;
  const int accesses = problem.sizes[which] / kCount;
#pragma unroll 2
  for (int64_t item = threadIdx.x & (threads - 1); item < count * problem.heads * accesses; item += threads) {
    const Division in_head = divide(item, accesses), in_token = divide(in_head.quotient, problem.heads);
    const int64_t token = first + in_token.quotient, head = in_token.remainder,
                  column = in_head.remainder * kCount;
    const auto values = Pack<T, kCount>::load(
        problem.news[which].at<const T>(tokens.index, tokens.first_row + token, head, column));
    const CacheRows<Stored> rows{problem.caches[which], problem.pages, tokens.index, head};
    Stored* to = rows.row(tokens.keys.begin + token) + column * rows.column_stride();
    if constexpr (std::is_same_v<T, Stored>) {
      values.store(to);
    } else if constexpr (kCount == 1) {
      *to = from_float<Float8>(values[0] / problem.scales[which].at(head));
    } else {
      Pack<Float8, kCount>::of([&, scale = problem.scales[which].at(head)](int i) {
        return values[i] / scale;
      }).store(to);
    }
  }
}

template <class T, class Stored, int kCount>
__global__ void __launch_bounds__(kAppendThreads, kCount == 1 ? 2 : 4)
    append_kernel(const __grid_constant__ AppendProblem problem, int64_t tiles, int tile_rows) {
  wait_for_earlier_kernels();
  if (has_bad_offsets(problem.packing)) return;
#pragma unroll 1
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x)
    append_tile<T, Stored, kCount>(problem, tile, tile_rows);
}

template <class T>
Status append_tokens(const AppendKvArgs<T>& args, Cuda cuda) {
  return run_checked(args, cuda, [cuda](const AppendProblem& problem, auto type, auto stored) {
    using Element = typename decltype(type)::type;
    using Stored = typename decltype(stored)::type;
    constexpr int kCount = kChunk<Element>;
    bool is_wide = true;
    for (int which = 0; which < problem.arrays(); ++which) {
      is_wide &= problem.sizes[which] % kCount == 0 && problem.news[which].has_aligned_runs(3, 16) &&
                 problem.caches[which].has_aligned_runs(3, kCount * sizeof(Stored));
    }
    // Enough blocks to fill a GPU, and so few for one sequence that looking at its pages stays cheap.
    constexpr int64_t kMostBlocksPerSequence = 1024, kEnoughBlocks = 1 << 24;
    const int64_t blocks_per_sequence =
        lesser(kMostBlocksPerSequence, ceil_div(kEnoughBlocks, greater<int64_t>(problem.batch, 1)));
    const int tile_rows = int(lesser<int64_t>(ceil_div(problem.length, blocks_per_sequence), INT32_MAX));
    const int64_t tiles = problem.tiles(tile_rows);
    const Grid grid{lesser(tiles, problem.packing ? kMostCheckingBlocks : kMaxGridBlocks), kAppendThreads};
    return is_wide ? launch<append_kernel<Element, Stored, kCount>>(grid, cuda, problem, tiles, tile_rows)
                   : launch<append_kernel<Element, Stored, 1>>(grid, cuda, problem, tiles, tile_rows);
  });
}

}  // namespace surekern::detail::fmha
