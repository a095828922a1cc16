// What both norm kernels share: the passes over a row, and how they are launched.
#pragma once

#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/launch.cuh"
#include "surekern/norm/chunk.cuh"
#include "surekern/norm/sums.cuh"

namespace surekern::detail::norm {

/// The thread's row, which may be past the last. Such a thread holds nothing, and still takes part in the
/// sums.
SUREKERN_DEVICE int64_t own_row(const NormPlan& plan) {
  return int64_t{fresh_block_number() >> plan.cluster_bits} * blockDim.y + threadIdx.y;
}

SUREKERN_DEVICE void read_ahead(const NormPlan& plan) {
  read_ahead(plan.ahead[NormProblem::kX]);
  read_ahead(plan.ahead[NormProblem::kSecond]);
}

/// Starts to bring the warp's span of a round into L2.
template <class Types>
SUREKERN_DEVICE void prefetch_round(const NormProblem& problem, const NormPlan& plan, const Cluster& cluster,
                                    int round) {
  constexpr int kPerLane = kSpanChunks * kChunk<typename Types::T>;
  const int64_t row = own_row(plan), block = int64_t{round} * cluster.blocks + cluster.rank;
  const int64_t column = (block * blockDim.x + fresh_thread_number()) * kPerLane;
  if (row >= plan.rows || column >= problem.width) return;
  const NormProblem::Place place = problem.locate<Types>(row);
  prefetch_to_l2(problem.at<const typename Types::T>(NormProblem::kX, place, column));
  if (problem.arrays[NormProblem::kSecond])
    prefetch_to_l2(problem.at<const typename Types::Second>(NormProblem::kSecond, place, column));
}

/// Calls `visit(chunk, place)` with the place in shared memory where the thread parks each chunk of a round.
/// No other thread touches it.
template <class Chunk, int kChunks, class Visit>
SUREKERN_DEVICE void for_each_parked(const NormPlan& plan, int round, Chunk (&chunks)[kChunks], Visit visit) {
  alignas(16) extern __shared__ unsigned char norm_memory[];
  const int threads = blockDim.x * blockDim.y;
  auto* places = reinterpret_cast<typename Chunk::Totals*>(norm_memory + plan.buffers_bytes) +
                 round * kChunks * threads + threadIdx.y * blockDim.x + fresh_thread_number();
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk)
    visit(chunks[chunk].totals(),
          reinterpret_cast<typename Chunk::Totals::Element*>(places + chunk * threads));
}

/// `part` is the thread's share of the row. `part.load(round)` brings a round of it into the registers, and
/// returns its moments. Of several rounds, those that shared memory cannot hold are loaded again for each
/// pass.
template <class Types, class Part>
SUREKERN_DEVICE void normalise(const NormProblem& problem, const NormPlan& plan, const Cluster& cluster,
                               int rounds, Part& part) {
  const auto load_again = [&](int round) {
    if (round >= plan.parked_rounds) return void(part.load(round));
    part.turn_to(round);
    for_each_parked(plan, round, part.chunks, [](auto& totals, auto* place) { totals = totals.load(place); });
  };
  Moments raw{-0.0f, -0.0f};  // which an addition can leave out
  for (int round = 0; round < rounds; ++round) {
    if (round + 1 < rounds) prefetch_round<Types>(problem, plan, cluster, round + 1);
    raw = raw + part.load(round);
    if (rounds > 1 && round < plan.parked_rounds)
      for_each_parked(plan, round, part.chunks,
                      [](auto& totals, auto* place) { totals.store_shared(place); });
  }
  if (rounds == 1) part.store_totals();
  RowStatistics row(problem, plan.per_column, sum_over_row<0>(raw, cluster));

  const bool any_is_rough = for_any_row(row.is_rough);
  if (__builtin_expect(any_is_rough, 0)) {
    Moments centred{-0.0f, -0.0f};
    for (int round = 0; round < rounds; ++round) {
      if (rounds > 1) load_again(round);
      centred = centred + part.centred_moments(row);
    }
    centred = sum_over_row<1>(centred, cluster);
    if (row.is_rough) row.refine(problem, centred);
  }

  // Backwards, because the last rounds are the likeliest to be in L2.
  for (int round = rounds - 1; round >= 0; --round) {
    if (round < rounds - 1) load_again(round);
    if (rounds > 1) part.store_totals();  // only now, or in place they would be added again
    part.store_results(row, any_is_rough);
  }
  if (cluster.blocks > 1) cluster.sync();  // no block ends before the others have read its sums
}

/// Calls `body(NormTypes{}, Type<Weight>{})`.
template <class T, class Body>
Status dispatch_kernel_types(const NormProblem& problem, Body body) {
  return dispatch_norm_types<T>(problem, [&](auto types) {
    return dispatch_same_or_float32<T>(problem.column_type(),
                                       [&](auto weight) { return body(types, weight); });
  });
}

template <auto kKernel>
Status launch_norm(const NormProblem& problem, const NormPlan& plan, Cuda cuda) {
  const Grid grid{plan.blocks, dim3(plan.threads_per_row, plan.rows_per_block), plan.shared_bytes,
                  plan.blocks_per_row};
  return launch<kKernel>(grid, cuda, problem, plan);
}

}  // namespace surekern::detail::norm
