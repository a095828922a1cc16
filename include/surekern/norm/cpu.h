// The norms on the CPU. One thread takes a whole row, and re-reads it from its cache for each pass.
#pragma once

#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"
#include "surekern/norm/args.h"

namespace surekern::detail {
inline namespace SUREKERN_ISA {

/// Adds `term(first, count, sum)` up over a row, in an order that follows from the width alone.
template <class Term>
float sum_over_row(int64_t width, Term term) {
  constexpr int kChains = 4;        // hide the latency of an addition
  constexpr int64_t kBlock = 4096;  // partial sums keep the error of very wide rows small
  Floats total{};
  for (int64_t first = 0; first < width;) {
    const int64_t end = lesser(first + kBlock, width);
    Floats sums[kChains] = {};
    for (; first + kChains * kLanes <= end; first += kChains * kLanes) {
      for (int chain = 0; chain < kChains; ++chain) {
        sums[chain] = term(first + chain * kLanes, kLanes, sums[chain]);
      }
    }
    for (; first < end; first += kLanes) {
      sums[0] = term(first, int(lesser<int64_t>(kLanes, end - first)), sums[0]);
    }
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  return sum_lanes(total);
}

/// `scales` and `shifts` are the weight and the bias as floats, or null.
template <bool kCentres, class T, class Total>
void normalise_row(Line<const Total> total, Line<T> out, int64_t width, float eps, const float* scales,
                   const float* shifts) {
  const auto mean_of = [width](auto term) { return sum_over_row(width, term) / float(width); };
  // The mean is held as two floats: the second is what rounding took from the first.
  float mean = 0, correction = 0;
  const auto centred = [&](int64_t first, int count) {
    const Floats values = total.load(first, count);
    return kCentres ? first_lanes(values - mean - correction, count, 0) : values;
  };
  if constexpr (kCentres) {
    const auto add = [&](int64_t first, int count, Floats sum) { return sum + centred(first, count); };
    mean = mean_of(add);
    correction = mean_of(add);
  }
  const float variance = mean_of([&](int64_t first, int count, Floats sum) {
    const Floats values = centred(first, count);
    return multiply_add(values, values, sum);
  });
  const float inverse_deviation = 1 / std::sqrt(variance + eps);
  for_each_vector(width, [=](int64_t first, int count) {
    const Floats scale = scales ? load_vector(scales + first) : broadcast(1);
    const Floats shift = shifts ? load_vector(shifts + first) : broadcast(-0.0f);
    out.store(first, count, multiply_add(centred(first, count) * inverse_deviation, scale, shift));
  });
}

template <class T, class Total>
Status norm_rows(const NormProblem& problem, const float* scales, const float* shifts, Cpu cpu) {
  return parallel_for(cpu, {problem.rows.count, problem.width}, [&](int64_t row, float*) {
    const auto offsets = problem.rows.locate(row);
    const auto line = [&](auto type, int array) {
      using Element = typename decltype(type)::type;
      return Line<Element>{problem.row<Element>(array, offsets), problem.arrays[array].strides[0]};
    };
    if (problem.adds()) {
      const auto x = line(Type<const T>{}, NormProblem::kX);
      const auto residual = line(Type<const Total>{}, NormProblem::kResidual);
      const auto sum = line(Type<Total>{}, NormProblem::kResidualOut);
      for_each_vector(problem.width, [=](int64_t first, int count) {
        sum.store(first, count, x.load(first, count) + residual.load(first, count));
      });
    }
    const auto total =
        line(Type<const Total>{}, problem.adds() ? NormProblem::kResidualOut : NormProblem::kX);
    const auto normalise = problem.centres ? normalise_row<true, T, Total> : normalise_row<false, T, Total>;
    normalise(total, line(Type<T>{}, NormProblem::kOut), problem.width, problem.eps, scales, shifts);
  });
}

inline Status columns_as_floats(const Strided<1>& columns, int64_t width, FloatBuffer& floats) {
  if (!columns) return {};
  SUREKERN_TRY(floats.allocate(round_up<int64_t>(width, kLanes)));
  copy_as_floats(columns.data, columns.dtype, 0, columns.strides[0], width, floats.data());
  return {};
}

template <class T>
Status norm(const NormArgs<T>& args, NormKind kind, Cpu cpu) {
  return run_checked(args, kind, [cpu](const NormProblem& problem, auto type) -> Status {
    using Element = typename decltype(type)::type;
    FloatBuffer scales, shifts;
    SUREKERN_TRY(columns_as_floats(problem.weight, problem.width, scales));
    SUREKERN_TRY(columns_as_floats(problem.bias, problem.width, shifts));
    if (problem.weight_offset != 0) {
      const DefaultFloatMode mode;
      for (int64_t column = 0; column < problem.width; ++column)
        scales.data()[column] += problem.weight_offset;
    }
    return dispatch_same_or_float32<Element>(problem.total_type(), [&](auto total) {
      return norm_rows<Element, typename decltype(total)::type>(problem, scales.data(), shifts.data(), cpu);
    });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
