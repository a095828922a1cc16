// The small kernels around the pair kernels: what those read for each token, and what follows from their
// terms.
#pragma once

#include "surekern/cuda/quad.cuh"
#include "surekern/scan/backward/tuning.h"
#include "surekern/scan/chunked/chunk.cuh"

namespace surekern::detail::scan {

inline constexpr int kScalarWarps = 8;

/// A warp's head in a span. Each lane has a few neighbouring tokens.
template <Rule kRule>
struct HeadInSpan : Span {
  static constexpr int kSpan = span_of(kRule), kEach = kSpan / 32;
  int64_t number;
  int head;

  SUREKERN_DEVICE bool find(const GradientParams& params) {
    const Division place =
        divide(int64_t{blockIdx.x} * kScalarWarps + threadIdx.x / 32, params.problem.heads);
    number = place.quotient, head = int(place.remainder);
    return number < params.spans && Span::find(params.problem, number, kSpan);
  }

  static SUREKERN_DEVICE int token(int i) { return threadIdx.x % 32 * kEach + i; }

  /// 0 for padding, and for an array that is absent.
  SUREKERN_DEVICE void load(const Strided<3>& array, float (&values)[kEach]) const {
    Unconverted loaded[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (array && token(i) < tokens)
        loaded[i] = Unconverted::load(array.data, array.dtype, array.offset(index, first + token(i), head));
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = loaded[i].value(array.dtype);
  }

  SUREKERN_DEVICE void store(const Strided<3>& array, const float (&values)[kEach]) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (array && token(i) < tokens) array.set_real(values[i], index, first + token(i), head);
    }
  }

  SUREKERN_DEVICE void load_resets(const ScanProblem& problem, uint32_t (&resets)[kEach]) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      resets[i] = token(i) < tokens ? problem.reset_at(index, first + token(i)) : 0;
  }

  /// The selective scan's d and its derivative. Both are 0 for padding.
  SUREKERN_DEVICE void load_steps(const ScanProblem& problem, float (&steps)[kEach],
                                  float (&slopes)[kEach]) const {
    load(problem.step, steps);
    const float bias = problem.dt_bias ? problem.dt_bias.real(head) : 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) steps[i] += bias;
    step_sizes<GpuMath>(problem, steps, slopes);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (token(i) >= tokens) steps[i] = slopes[i] = 0;
    }
  }
};

/// Of one item. Unless it has heads, it has nothing else either.
SUREKERN_DEVICE PairWork find_pair_work(const GradientParams& params, int64_t item) {
  const GradientProblem& problem = params.problem;
  const Division by_parts = divide(item, params.head_parts),
                 by_groups = divide(by_parts.quotient, problem.groups);
  PairWork work{};
  if (!work.find(problem, by_groups.quotient, params.span)) return {};
  work.number = by_groups.quotient, work.group = int(by_groups.remainder),
  work.part = int(by_parts.remainder);
  const auto start = [&](int part) {
    return work.group * problem.group_heads + problem.group_heads * part / params.head_parts;
  };
  const int head = work.first_head = start(work.part);
  work.heads = start(work.part + 1) - head;
  work.state = !work.is_first     ? params.states.inside(work.index, work.first, head)
               : work.reads_state ? params.states.at_edge(work.sequence, head)
                                  : nullptr;
  work.change = !work.is_last       ? params.changes.inside(work.index, work.first + work.tokens, head)
                : problem.state_out ? params.changes.at_edge(work.sequence, head)
                                    : nullptr;
  return work;
}

template <Rule kRule>
SUREKERN_DEVICE void find_span_decays(const GradientParams& params) {
  using Own = HeadInSpan<kRule>;
  const GradientProblem& problem = params.problem;
  Own own;
  if (!own.find(params)) return;
  float sums[Own::kEach], weights[Own::kEach];
  if constexpr (kRule == Rule::delta) {
    own.load(problem.step, sums);
    own.load(problem.beta, weights);
  } else {
    const float rate = finite_rate(problem.A.real(own.head));
    uint32_t resets[Own::kEach];
    own.load_resets(problem, resets);
    own.load_steps(problem, weights, sums);
#pragma unroll
    for (int i = 0; i < Own::kEach; ++i) sums[i] = resets[i] ? -kInfinity : weights[i] * rate;
  }
  float total = 0;
#pragma unroll
  for (int i = 0; i < Own::kEach; ++i) sums[i] = total += in_powers_of_two(sums[i]);
  const int lane = threadIdx.x % 32;
  const float before = __shfl_up_sync(kWholeWarp, warp_inclusive_sum(total, lane), 1);
  auto& decays = static_cast<SpanDecays<Own::kSpan>*>(params.decays)[own.number * problem.heads + own.head];
  Pack<float, Own::kEach>::of([&](int i) {
    return sums[i] + (lane > 0 ? before : 0);
  }).store(decays.log_sums + own.token(0));
  Pack<float, Own::kEach>::of([&](int i) { return weights[i]; }).store(decays.weights + own.token(0));
}

/// It follows the walk back, and needs nothing of it. A warp takes a head, and there are no more items than
/// those.
template <Rule kRule>
__global__ void __launch_bounds__(32 * kScalarWarps)
    prepare_spans_kernel(const __grid_constant__ GradientParams params) {
  start_beside_previous_kernel();
  const int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (item < params.pair_items()) params.works[item] = find_pair_work(params, item);
  find_span_decays<kRule>(params);
  if (blockIdx.x + 1 == gridDim.x) wait_for_earlier_kernels();
}

/// The gradients of dt and the parameters, or of g and beta: see pairs.cuh.
template <Rule kRule>
__global__ void __launch_bounds__(32 * kScalarWarps)
    step_gradients_kernel(const __grid_constant__ GradientParams params, int terms_each) {
  using Own = HeadInSpan<kRule>;
  const GradientProblem& problem = params.problem;
  const int lane = threadIdx.x % 32;
  wait_for_earlier_kernels();
  Own own;
  if (!own.find(params)) return;
  float log_decays[Own::kEach] = {}, directs[Own::kEach] = {}, crossing = 0, skipped = 0;
  const auto* terms = static_cast<const PairTerms<Own::kSpan>*>(params.terms) +
                      (own.number * problem.heads + own.head) * terms_each;
#pragma unroll 2
  for (int number = 0; number < terms_each; ++number, ++terms) {
#pragma unroll
    for (int i = 0; i < Own::kEach; ++i) {
      const TokenTerms token = terms->tokens[own.token(i)];
      log_decays[i] += token.balance, directs[i] += token.direct;
    }
    const BlockTerms block = lane < Own::kSpan / 16 ? terms->blocks[lane] : BlockTerms{};
    crossing += block.crossing, skipped += block.skipped;
  }
  float total = 0;
#pragma unroll
  for (int i = Own::kEach - 1; i >= 0; --i) log_decays[i] = total += log_decays[i];
  // Lane 31 - l gets the sum over the lanes from l on.
  const float mirrored = warp_inclusive_sum(__shfl_sync(kWholeWarp, total, 31 - lane), lane);
  const float later = __shfl_sync(kWholeWarp, mirrored, (30 - lane) & 31),
              from_end = warp_sum(crossing) + (lane < 31 ? later : 0);
#pragma unroll
  for (int i = 0; i < Own::kEach; ++i) log_decays[i] += from_end;
  // Nothing is before a first token without a state, so its sum is only rounding.
  if (lane == 0 && own.is_first && !own.reads_state) log_decays[0] = 0;

  if constexpr (kRule == Rule::delta) {
    own.store(problem.grad_step, log_decays);
    own.store(problem.grad_beta, directs);
  } else {
    float steps[Own::kEach], slopes[Own::kEach], of_rate = 0, of_bias = 0;
    uint32_t resets[Own::kEach];
    own.load_resets(problem, resets);
    own.load_steps(problem, steps, slopes);
    const float rate = finite_rate(problem.A.real(own.head));
#pragma unroll
    for (int i = 0; i < Own::kEach; ++i) {
      if (own.token(i) >= own.tokens) continue;
      if (resets[i]) log_decays[i] = 0;
      of_rate = fmaf(steps[i], log_decays[i], of_rate);
      of_bias += directs[i] = fmaf(rate, log_decays[i], directs[i]) * slopes[i];
    }
    own.store(problem.grad_step, directs);
    const auto share = [&](const ParameterShares& of, float term) {
      const float sum = warp_sum(term);
      if (lane == 0) *of.shares.at<float>(own.number, own.head) = sum;
    };
    share(params.shares.A, of_rate);
    share(params.shares.bias, of_bias);
    if (!problem.given.column_skips) share(params.shares.D, skipped);
  }
}

inline constexpr int kGatingThreads = 128;

/// A thread takes four columns through a span. It finds dy under a gate, and the shares of a D with columns.
template <class T>
__global__ void __launch_bounds__(kGatingThreads)
    gating_kernel(const __grid_constant__ GradientParams params) {
  constexpr int kInFlight = 4;
  const GradientProblem& problem = params.problem;
  const Division quad = divide(int64_t{blockIdx.x} * kGatingThreads + threadIdx.x,
                               ceil_div(problem.head_size, 4)),
                 place = divide(quad.quotient, problem.heads);
  const int head = int(place.remainder), column = 4 * int(quad.remainder);
  wait_for_earlier_kernels();
  Span span;
  if (place.quotient >= params.spans || !span.find(problem, place.quotient, params.span)) return;
  const auto at = [&](const Strided<4>& array, int token, bool is_needed = true) {
    return QuadPlace{array.data, dtype_of<T>(), array.offset(span.index, span.first + token, head, column),
                     array.strides[3], is_needed && token < span.tokens ? problem.head_size - column : 0};
  };
  const auto load = [](const QuadPlace& from) { return bit_cast<Pack<T, 8>>(Quad::load(from).words); };
  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < span.tokens; first += kInFlight) {
    Pack<T, 8> changes[kInFlight], gates[kInFlight], x[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      changes[i] = load(at(problem.grad_out, first + i));
      gates[i] = load(at(problem.gate, first + i, problem.given.gate));
      x[i] = load(at(problem.v, first + i, problem.given.column_skips));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      float dy[4];
#pragma unroll
      for (int own = 0; own < 4; ++own) {
        dy[own] = changes[i][own] * (problem.given.gate ? silu(gates[i][own]) : 1);
        sums[own] = fmaf(dy[own], x[i][own], sums[own]);
      }
      Quad::store(at(params.gated, first + i, problem.given.gate), {dy[0], dy[1], dy[2], dy[3]});
    }
  }
  const Strided<4>& shares = params.shares.D.shares;
  if (problem.given.column_skips)
    Quad::store({shares.data, DType::float32, shares.offset(place.quotient, head, column), 1,
                 problem.head_size - column},
                {sums[0], sums[1], sums[2], sums[3]});
}

}  // namespace surekern::detail::scan
