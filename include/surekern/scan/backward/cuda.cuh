// Launches the kernels for the scans' gradients, and then adds up their shares.
#pragma once

#include "surekern/cuda/part_sums.cuh"
#include "surekern/cuda/state_readers.cuh"
#include "surekern/scan/backward/args.h"
#include "surekern/scan/backward/chunked/spans.cuh"
#include "surekern/scan/backward/chunked/walks.cuh"
#include "surekern/scan/backward/general/kernels.cuh"
#include "surekern/scan/backward/narrow/kernel.cuh"
#include "surekern/scan/backward/sums.h"

namespace surekern::detail::scan {

inline constexpr int kSumThreads = 256;

SUREKERN_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * kSumThreads + threadIdx.x; }
inline Grid grid_for(int64_t threads) { return {ceil_div<int64_t>(threads, kSumThreads), kSumThreads}; }

/// These are templates only so that several units may define them.
///
/// The parameters' shares start as zeros. So does all the scratch if the offsets are bad, because then no
/// walk writes what the later kernels read.
template <class Word>
__global__ void __launch_bounds__(kSumThreads)
    clear_scratch_kernel(Word* words, int64_t of_shares, int64_t all,
                         const __grid_constant__ Packing packing) {
  wait_for_earlier_kernels();
  const int64_t count = has_bad_offsets(packing) ? all : of_shares;
#pragma unroll 1
  for (int64_t word = thread_in_grid(); word < count; word += int64_t{gridDim.x} * kSumThreads)
    words[word] = {};
}

template <class Word>
Status clear_scratch(const GradientParams& params, void* scratch, Cuda cuda) {
  constexpr int64_t kCheckingBlocks = 256;
  const Packing& packing = params.problem.packing;
  const auto of_shares = int64_t(params.shares.parameter_bytes / sizeof(Word));
  return launch<clear_scratch_kernel<Word>>(
      packing ? Grid{kCheckingBlocks, kSumThreads} : grid_for(of_shares), cuda, static_cast<Word*>(scratch),
      of_shares, int64_t(params.bytes / sizeof(Word)), packing);
}

template <class Problem>
__global__ void __launch_bounds__(kSumThreads)
    token_sums_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Shares shares) {
  const Division place = divide(thread_in_grid() / 32, problem.groups);
  wait_for_earlier_kernels();
  if (place.quotient >= problem.tokens()) return;
  TokenSums<32>(problem, place.quotient, int(place.remainder), threadIdx.x % 32)
      .finish(shares, [](float sum) { return warp_sum(sum); });
}

template <class Problem>
__global__ void __launch_bounds__(kSumThreads)
    gather_states_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Shares shares) {
  const Division entry = divide(thread_in_grid(), problem.state_size),
                 column = divide(entry.quotient, problem.head_size),
                 head = divide(column.quotient, problem.heads);
  wait_for_earlier_kernels();
  if (head.quotient < problem.slots.rows)
    gather_state(problem, shares, head.quotient, int(head.remainder), int(column.remainder),
                 int(entry.remainder));
}

template <class T, Rule kRule>
Status find_shares(const GradientParams& params, Cuda cuda) {
  if (params.kernel == ScanKernel::recurrent) return launch_general_gradients<kRule>(params, cuda);
  GpuFacts gpu;
  SUREKERN_TRY(gpu_facts<GradientParams>(gpu));
  return dispatch_float<T>(params.problem.v.dtype, [&](auto type) -> Status {
    using Element = typename decltype(type)::type;
    if constexpr (kRule != Rule::by_entry && !std::is_same_v<Element, float>) {
      if (params.kernel == ScanKernel::chunked) {
        SUREKERN_TRY(launch_walks<kRule, Element>(params, gpu, cuda));
        return launch_spans<kRule, Element>(params, gpu, cuda);
      }
    }
    if constexpr (kRule == Rule::delta) {
      return launch_general_gradients<kRule>(params, cuda);
    } else {
      return launch_narrow_gradients<Element>(params, gpu, cuda);
    }
  });
}

template <class Params>
Status add_shares(const Params& params, Cuda cuda) {
  auto problem = params.problem;
  const Shares& shares = params.shares;
  // The pair kernels' shares are already those of the given q and k.
  if (params.kernel == ScanKernel::chunked) problem.l2_norm = false;
  if (shares.keys || problem.packing || problem.given.slots || problem.heads == 0) {
    SUREKERN_TRY(launch<token_sums_kernel<decltype(problem)>>(
        grid_for(32 * problem.tokens() * problem.groups), cuda, problem, shares));
  }
  for (const ParameterShares* each : {&shares.A, &shares.D, &shares.bias})
    SUREKERN_TRY(add_parts(each->sums, cuda));
  if (!problem.gathers_states()) return {};
  if (problem.readers) SUREKERN_TRY(link_readers(problem, cuda));
  return launch<gather_states_kernel<decltype(problem)>>(
      grid_for(problem.slots.rows * problem.channels() * problem.state_size), cuda, problem, shares);
}

template <class T>
Status spoil_if_bad(const Packing& packing, const SelectiveScanBackwardArgs<T>& args, Cuda cuda) {
  return detail::spoil_if_bad(packing, {}, cuda, args.grad_x, args.grad_dt, args.grad_A, args.grad_B,
                              args.grad_C, args.grad_D, args.grad_gate, args.grad_dt_bias, args.grad_state);
}

template <class T>
Status spoil_if_bad(const Packing& packing, const DeltaRuleBackwardArgs<T>& args, Cuda cuda) {
  return detail::spoil_if_bad(packing, {}, cuda, args.grad_q, args.grad_k, args.grad_v, args.grad_g,
                              args.grad_beta, args.grad_state);
}

template <class T, class Args, class Forward>
Status scan_backward(const Args& args, BackwardFunction<Forward> function, Cuda cuda) {
  return if_accepted(args, function, cuda, [&]() -> Status {
    const GradientParams params(describe_gradients(args), args.workspace.data);
    SUREKERN_TRY(check_workspace(args.workspace, params.bytes));
    SUREKERN_TRY(clear_scratch<uint4>(params, args.workspace.data, cuda));
    SUREKERN_TRY(dispatch_rule(params.problem, function.forward, [&](auto rule) {
      return find_shares<T, decltype(rule)::value>(params, cuda);
    }));
    SUREKERN_TRY(add_shares(params, cuda));
    return spoil_if_bad(params.problem.packing, args, cuda);
  });
}

}  // namespace surekern::detail::scan
