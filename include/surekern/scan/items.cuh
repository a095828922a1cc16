// Lists the items of packed sequences, the longest first, so that none starts late and ends alone.
#pragma once

#include "surekern/cuda/bad_offsets.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/scan/tuning.h"

namespace surekern::detail::scan {

inline constexpr int kListThreads = 256;

/// By a whole grid, for bad offsets. A new state without slots is a result, and any other is the caller's.
SUREKERN_DEVICE void spoil_results(const ScanProblem& problem) {
  fill_with_nan(problem.out, {problem.batch, problem.length, problem.heads, problem.head_size});
  if (!problem.slots.are_given() && problem.state_out.data != problem.state.data)
    fill_with_nan(problem.state_out,
                  {problem.sequences, problem.heads, problem.head_size, problem.state_size});
}

/// A counting sort. The order within a class varies from run to run, and changes no result.
template <class Params>
__global__ void __launch_bounds__(kListThreads) list_items_kernel(const __grid_constant__ Params params) {
  const ScanProblem& problem = params.problem;
  const Schedule& schedule = params.schedule;
  __shared__ int places[32];
  wait_for_earlier_kernels();
  const bool is_bad = has_bad_offsets(problem.packing);
  if (is_bad) spoil_results(problem);
  if (blockIdx.x > 0) return;

  const auto for_each_sequence = [&](auto body) {
#pragma unroll 1
    for (int number = threadIdx.x; !is_bad && number < problem.sequence_count(); number += kListThreads) {
      const Interval<int64_t> tokens = problem.tokens_of(number);
      const int parts = schedule.parts_of(tokens.end - tokens.begin);
      // A float's bits count quarters of an octave from bit 21 on.
      const int quarters =
          (__float_as_int(float(problem.length)) - __float_as_int(float(tokens.end - tokens.begin))) >> 21;
      body(number, parts, places[parts > 1 ? 0 : 1 + lesser(quarters, 30)]);
    }
    __syncthreads();
  };
  if (threadIdx.x < 32) places[threadIdx.x] = 0;
  __syncthreads();
  for_each_sequence([&](int, int parts, int& count) { atomicAdd(&count, parts); });
  if (threadIdx.x < 32) {
    const int count = places[threadIdx.x];
    places[threadIdx.x] = warp_inclusive_sum(count, threadIdx.x) - count;
  }
  __syncthreads();
  for_each_sequence([&](int number, int parts, int& place) {
    Item* const items = schedule.list + atomicAdd(&place, parts);
    for (int part = 0; part < parts; ++part) items[part] = {number, part, parts};
  });
  for (int64_t number = places[31] + threadIdx.x; number < schedule.items; number += kListThreads)
    schedule.list[number] = {-1, 0, 0};
}

template <class Params>
Status list_items(const Params& params, Cuda cuda) {
  return launch<list_items_kernel<Params>>({kSpoilBlocks, kListThreads}, cuda, params);
}

}  // namespace surekern::detail::scan
