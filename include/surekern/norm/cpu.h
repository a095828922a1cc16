// The norms on the CPU. One thread takes a whole row, and re-reads it from its cache for the second pass.
#pragma once

#include "surekern/cpu/columns.h"
#include "surekern/cpu/statistics.h"
#include "surekern/norm/args.h"

namespace surekern::detail::norm {
inline namespace SUREKERN_ISA {

/// A row that a later pass needs. Each pass fetches for another, which keeps memory busy throughout.
class RowAhead {
 public:
  template <class Problem>
  RowAhead(const Problem& problem, int array, const typename Problem::Place& place) {
    const Strided<1>& rows = problem.arrays[array];
    const int bytes = size_of(rows.dtype);
    first_ = reinterpret_cast<uintptr_t>(rows.data) +
             (place.offsets.of[array] + rows.offset(place.first_column)) * bytes;
    step_bytes_ = rows.strides[0] * bytes;
  }

  void fetch(int64_t column) const { prefetch(first_ + column * step_bytes_); }

 private:
  uintptr_t first_;
  int64_t step_bytes_;
};

template <class Types>
class NormRow {
 public:
  /// `scratch` holds a gated row.
  NormRow(const NormProblem& problem, int64_t row, float* scratch)
      : problem_(problem),
        place_(problem.locate<Types>(row)),
        next_(problem.locate<Types>(row + 1)),
        total_(total_line(scratch)) {}

  /// Also stores what is normalised, unless that is x itself.
  RowStatistics find_statistics() const {
    const Line<Total> total = total_;
    const Line<const T> x = line<const T>(NormProblem::kX);
    const auto second = line<const typename Types::Second>(NormProblem::kSecond);
    const RowAhead out(problem_, NormProblem::kOut, place_);
    Moments raw;
    if constexpr (Types::kGates) {
      raw = moments_of(problem_.width, [=, norm_first = problem_.norm_first](int64_t first, int count) {
        out.fetch(first);
        const Floats values = x.load(first, count), gated = values * silu(second.load(first, count));
        store_vector(total.data + first, gated);
        return norm_first ? values : gated;
      });
    } else if (problem_.adds) {
      raw = moments_of(problem_.width, [=](int64_t first, int count) {
        out.fetch(first);
        const Floats sums = rounded_to<Total>(x.load(first, count) + second.load(first, count));
        total.store(first, count, sums);
        return sums;
      });
    } else {
      raw = moments_of(problem_.width, [=](int64_t first, int count) {
        out.fetch(first);
        return total.load(first, count);
      });
    }
    return statistics_of(problem_, raw, total);
  }

  /// `weights` and `biases` are contiguous, or null.
  template <class Out, class Weight>
  void store(const RowStatistics row, const Weight* weights, const Weight* biases) const {
    const Line<Total> total = total_;
    const Line<Out> out = line<Out>(NormProblem::kOut);
    const Line<const Weight> scales{weights ? weights + place_.first_column : nullptr, 1}, shifts{biases, 1};
    const float offset = problem_.weight_offset, per_scale = 1 / problem_.out_scale.at(0);
    const RowAhead next_x(problem_, NormProblem::kX, next_);
    const RowAhead next_second(
        problem_, problem_.arrays[NormProblem::kSecond] ? NormProblem::kSecond : NormProblem::kX, next_);
    for_each_vector(problem_.width, [=](int64_t first, int count) {
      next_x.fetch(first);
      next_second.fetch(first);
      const Floats scale = scales.data ? scales.load(first, count) + offset : broadcast(1);
      const Floats shift = shifts.data ? shifts.load(first, count) : broadcast(-0.0f);
      const Floats results = multiply_add(normalised(total.load(first, count), row), scale, shift);
      out.store(first, count, std::is_same_v<Out, Float8> ? results * per_scale : results);
    });
  }

 private:
  using T = typename Types::T;
  using Total = typename Types::Total;

  template <class Element>
  Line<Element> line(int array) const {
    return {problem_.at<Element>(array, place_, 0), problem_.arrays[array].strides[0]};
  }

  Line<Total> total_line([[maybe_unused]] float* scratch) const {
    if constexpr (Types::kGates) return {scratch, 1};
    return line<Total>(problem_.adds ? NormProblem::kResidualOut : NormProblem::kX);
  }

  const NormProblem& problem_;
  NormProblem::Place place_, next_;
  Line<Total> total_;
};

template <class Types, class Weight>
Status norm_rows(const NormProblem& problem, const Weight* weights, const Weight* biases, Cpu cpu) {
  const Tasks tasks{problem.row_count(), problem.width, Types::kGates ? problem.width : 0};
  return parallel_for(cpu, tasks, [&](int64_t number, float* scratch) {
    const NormRow<Types> row(problem, number, scratch);
    const RowStatistics statistics = row.find_statistics();
    if (problem.quantises()) {
      row.template store<Float8>(statistics, weights, biases);
    } else {
      row.template store<typename Types::T>(statistics, weights, biases);
    }
  });
}

template <class Types>
Status norm_rows(const NormProblem& problem, Cpu cpu) {
  using T = typename Types::T;
  const auto is_contiguous = [](const Strided<1>& columns) { return !columns || columns.strides[0] == 1; };
  if (problem.column_type() != DType::float32 && is_contiguous(problem.weight) &&
      is_contiguous(problem.bias)) {
    return norm_rows<Types>(problem, problem.weight.at<const T>(), problem.bias.at<const T>(), cpu);
  }
  FloatBuffer buffers[2];
  const float *weights, *biases;
  SUREKERN_TRY(columns_as_floats(problem.weight, problem.width * problem.groups, buffers[0], weights));
  SUREKERN_TRY(columns_as_floats(problem.bias, problem.width * problem.groups, buffers[1], biases));
  return norm_rows<Types>(problem, weights, biases, cpu);
}

template <class T>
Status normalise(const NormArgs<T>& args, Function function, Cpu cpu) {
  return run_checked(args, function, cpu, [cpu](const NormProblem& problem, auto type) {
    return dispatch_norm_types<typename decltype(type)::type>(
        problem, [&](auto types) { return norm_rows<decltype(types)>(problem, cpu); });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::norm
