// gated_activation and its gradients on the CPU. A task is a band of one row.
#pragma once

#include "surekern/activation/args.h"
#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"

namespace surekern::detail::activation {
inline namespace SUREKERN_ISA {

struct VectorMath {
  static Floats exp2(Floats x) { return power_of_two(x); }
  static Floats reciprocal(Floats x) { return 1.0f / x; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return detail::multiply_add(a, b, c); }
};

template <class T, GateActivation kActivation, bool kBackward>
void activate_band(const GatedProblem& problem, int64_t row, int64_t begin, int64_t columns) {
  const GatedProblem::Offsets offsets = problem.rows.locate(row);
  const auto line = [&](auto type, int array) {
    using Element = typename decltype(type)::type;
    const int64_t stride = problem.stride(array);
    return Line<Element>{problem.row<Element>(array, offsets) + begin * stride, stride};
  };
  const auto gate = line(Type<const T>{}, GatedProblem::kGate), up = line(Type<const T>{}, GatedProblem::kUp);
  const auto activated = [=](int64_t first, int count) {
    return Functions<VectorMath, Floats>::at<kActivation>(gate.load(first, count));
  };
  if constexpr (kBackward) {
    const auto grad_out = line(Type<const T>{}, GatedProblem::kGradOut);
    const auto grad_gate = line(Type<T>{}, GatedProblem::kOut),
               grad_up = line(Type<T>{}, GatedProblem::kGradUp);
    for_each_vector(columns, [=](int64_t first, int count) {
      const Activated<Floats> found = activated(first, count);
      const Floats change = grad_out.load(first, count);
      grad_gate.store(first, count, found.slope * up.load(first, count) * change);
      grad_up.store(first, count, found.value * change);
    });
  } else {
    const auto store_to = [&](auto out, float per_scale) {
      for_each_vector(columns, [=](int64_t first, int count) {
        out.store(first, count, activated(first, count).value * up.load(first, count) * per_scale);
      });
    };
    if (problem.quantises())
      return store_to(line(Type<Float8>{}, GatedProblem::kOut), 1 / problem.out_scale.at(0));
    store_to(line(Type<T>{}, GatedProblem::kOut), 1);
  }
}

template <bool kBackward, class Args>
Status activate(const Args& args, Cpu cpu) {
  return run_checked<kBackward>(args, cpu, [cpu](const GatedProblem& problem, auto type) {
    using T = typename decltype(type)::type;
    const int64_t band = lesser<int64_t>(problem.width, 8192), bands = ceil_div(problem.width, band);
    return parallel_for(cpu, {problem.rows.count * bands, 2 * band}, [&](int64_t task, float*) {
      const Division place = divide(task, bands);
      const int64_t begin = place.remainder * band;
      dispatch_activation(problem.activation, [&](auto kind) {
        activate_band<T, decltype(kind)::value, kBackward>(problem, place.quotient, begin,
                                                           lesser(band, problem.width - begin));
      });
    });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::activation
