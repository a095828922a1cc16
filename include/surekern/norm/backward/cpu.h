// The norms' gradients on the CPU. One thread takes a part of the rows, and keeps each as floats between its
// passes.
#pragma once

#include <utility>

#include "surekern/cpu/part_sums.h"
#include "surekern/norm/backward/args.h"
#include "surekern/norm/cpu.h"

namespace surekern::detail::norm {
inline namespace SUREKERN_ISA {

/// The rows of one group.
template <class Types>
class GradientRows {
 public:
  static int64_t scratch_floats(int64_t width) { return 4 * round_up<int64_t>(width, kLanes); }

  /// `weights` are contiguous, or null.
  GradientRows(const NormGradientProblem& problem, const float* weights, int64_t group, float* scratch)
      : problem_(problem),
        first_column_(group * problem.width),
        pitch_(scratch_floats(problem.width) / 4),
        weights_{weights ? weights + first_column_ : nullptr, 1},
        values_(scratch),
        dy_(values_ + pitch_),
        sums_(dy_ + pitch_) {
    std::memset(sums_, 0, 2 * size_t(pitch_) * sizeof(float));
  }

  void add_row(int64_t number) {
    const Problem::Place place{problem_.rows.locate(number), first_column_};
    store_gradients(place, find_row_gradient(place), {problem_.rows.locate(number + 1), first_column_});
  }

  /// Moves the sums of the rows since the last call into a part's.
  void flush(const PartSums& sums, int64_t part) {
    for (int plane = 0; plane < sums.planes; ++plane) {
      if (!sums.totals[plane]) continue;
      float *const from = sums_ + plane * pitch_, *const to = sums.at(part, plane, first_column_);
      for (int64_t column = 0; column < problem_.width; ++column)
        to[column] += std::exchange(from[column], 0.0f);
    }
  }

 private:
  using Problem = NormGradientProblem;
  using T = typename Types::T;
  using Input = typename Types::Second;

  template <class Element>
  Line<Element> line(int array, const Problem::Place& place) const {
    return {problem_.arrays[array] ? problem_.at<Element>(array, place, 0) : nullptr,
            problem_.arrays[array].strides[0]};
  }

  Floats weights(int64_t first, int count) const {
    return weights_.data ? weights_.load(first, count) + problem_.weight_offset : broadcast(1);
  }

  /// Leaves n in `values_`, and the gradient of n * weight in `dy_`.
  RowGradient find_row_gradient(const Problem::Place& place) const {
    const auto input = line<const Input>(Problem::kInput, place),
               gate = line<const Input>(Problem::kSecond, place);
    const auto grad_out = line<const T>(Problem::kGradOut, place);
    float *const values = values_, *const all_dy = dy_;
    const Moments raw =
        moments_of(problem_.width, [=, norm_first = problem_.norm_first](int64_t first, int count) {
          Floats value = input.load(first, count), dy = grad_out.load(first, count);
          if (Types::kGates) (norm_first ? dy : value) *= silu(gate.load(first, count));
          store_vector(values + first, value);
          store_vector(all_dy + first, dy);
          return value;
        });
    const RowStatistics row = statistics_of(problem_, raw, Line<const float>{values, 1});
    const auto g = [&](int64_t first, int count) {
      return load_vector(all_dy + first) * weights(first, count);
    };
    const RowAhead grad_x(problem_, Problem::kGradX, place);
    const Moments products = moments_of(problem_.width, [&](int64_t first, int count) {
      grad_x.fetch(first);
      const Floats n = first_lanes(normalised(load_vector(values + first), row), count, 0);
      store_vector(values + first, n);
      return g(first, count) * n;
    });
    return {problem_, row, 1 / float(problem_.width),
            problem_.centres ? moments_of(problem_.width, g).sum : 0, products.sum};
  }

  void store_gradients(const Problem::Place& place, const RowGradient row, const Problem::Place& next) const {
    const auto input = line<const Input>(Problem::kInput, place),
               second = line<const Input>(Problem::kSecond, place);
    const auto grad_out = line<const T>(Problem::kGradOut, place);
    const auto grad_x = line<T>(Problem::kGradX, place);
    const auto grad_second = line<Input>(Problem::kGradSecond, place);
    const RowAhead next_input(problem_, Problem::kInput, next),
        next_grad_out(problem_, Problem::kGradOut, next);
    const bool sums_biases = bool(problem_.grad_bias);
    for_each_vector(problem_.width, [=, self = *this](int64_t first, int count) {
      next_input.fetch(first);
      next_grad_out.fetch(first);
      const Floats n = load_vector(self.values_ + first), dy = load_vector(self.dy_ + first),
                   weight = self.weights(first, count);
      float *const weight_sums = self.sums_ + first, *const bias_sums = weight_sums + self.pitch_;
      store_vector(weight_sums, multiply_add(dy, n, load_vector(weight_sums)));
      if (sums_biases) store_vector(bias_sums, dy + load_vector(bias_sums));
      Floats of_x =
          multiply_add(-n, broadcast(row.mean_gn), multiply_add(dy, weight, broadcast(-row.mean_g))) *
          row.inverse_deviation;
      Floats of_second;
      if constexpr (Types::kGates) {
        const Floats gate = second.load(first, count);
        const bool norm_first = self.problem_.norm_first;
        of_second =
            (norm_first ? grad_out.load(first, count) * weight * n : of_x * input.load(first, count)) *
            silu_slope(gate);
        if (!norm_first) of_x *= silu(gate);
      } else {
        if (second.data) of_x += second.load(first, count);
        of_second = of_x;
      }
      grad_x.store(first, count, of_x);
      if (grad_second.data) grad_second.store(first, count, of_second);
    });
  }

  const Problem& problem_;
  int64_t first_column_, pitch_;
  Line<const float> weights_;
  float *values_, *dy_, *sums_;
};

template <class Types>
Status find_norm_gradients(const NormGradientProblem& problem, Cpu cpu) {
  constexpr int64_t kRun = 16;  // one long chain of sums would round too often
  const int64_t rows = problem.rows.count,
                part_rows = greater(ceil_div(rows, most_cpu_parts(problem.part_sums(1))), kRun);
  FloatBuffer weight_buffer, sum_buffer;
  const float* weights;
  SUREKERN_TRY(columns_as_floats(problem.weight, problem.width * problem.groups, weight_buffer, weights));
  PartSums sums = problem.part_sums(ceil_div(rows, part_rows));
  SUREKERN_TRY(sum_buffer.allocate(sums.floats()));
  sums.data = sum_buffer.data();

  const Tasks tasks{sums.parts * problem.groups, 2 * part_rows * problem.width,
                    GradientRows<Types>::scratch_floats(problem.width)};
  SUREKERN_TRY(parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
    const auto [part, group] = divide(task, problem.groups);
    for (int plane = 0; plane < sums.planes; ++plane) {
      if (!sums.totals[plane]) continue;
      std::memset(sums.at(part, plane, group * problem.width), 0, size_t(problem.width) * sizeof(float));
    }
    GradientRows<Types> of_group(problem, weights, group, scratch);
    for (int64_t row = part * part_rows, end = lesser(row + part_rows, rows); row < end; ++row) {
      of_group.add_row(row);
      if ((end - 1 - row) % kRun == 0) of_group.flush(sums, part);
    }
  }));
  return add_parts(sums, cpu);
}

template <class T>
Status normalise_backward(const NormBackwardArgs<T>& args, Function function, Cpu cpu) {
  return run_checked(args, function, cpu, [cpu](const NormGradientProblem& problem, auto type) {
    return dispatch_norm_types<typename decltype(type)::type>(
        problem, [&](auto types) { return find_norm_gradients<decltype(types)>(problem, cpu); });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::norm
