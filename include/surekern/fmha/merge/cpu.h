// merge_attention on the CPU: one row a task.
#pragma once

#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"
#include "surekern/fmha/merge/args.h"

namespace surekern::detail::fmha {
inline namespace SUREKERN_ISA {

template <class T>
void merge_row(const MergeProblem& problem, int64_t row) {
  const auto offsets = problem.rows.locate(row);
  const auto line = [&](int array) {
    return Line<T>{problem.row<T>(array, offsets), problem.arrays[array].strides[0]};
  };
  const MergeShares shares = shares_of(problem, offsets);
  const Line<T> a = line(problem.kOutA), b = line(problem.kOutB), out = line(problem.kOut);
  for_each_vector(problem.width, [&](int64_t first, int count) {
    const Floats from_a = shares.a == 0 ? Floats{} : a.load(first, count) * shares.a;
    out.store(first, count,
              shares.b == 0 ? from_a : multiply_add(b.load(first, count), broadcast(shares.b), from_a));
  });
  *problem.row<float>(problem.kLse, offsets) = shares.lse;
}

template <class T>
Status merge(const MergeAttentionArgs<T>& args, Cpu cpu) {
  return run_checked(args, cpu, [cpu](const MergeProblem& problem, auto type) {
    return parallel_for(cpu, {problem.rows.count, 3 * problem.width},
                        [&](int64_t row, float*) { merge_row<typename decltype(type)::type>(problem, row); });
  });
}

template <class T>
void find_merge_gradients(const MergeGradientProblem& problem, int64_t row) {
  const auto offsets = problem.rows.locate(row);
  const auto line = [&](int array) {
    return Line<T>{problem.row<T>(array, offsets), problem.arrays[array].strides[0]};
  };
  const MergeShares shares = shares_of(problem, offsets);
  Floats products{};
  for_each_vector(problem.width, [&](int64_t first, int count) {
    const Floats grad_out = line(problem.kGradOut).load(first, count);
    products = multiply_add(
        grad_out, line(problem.kOutA).load(first, count) - line(problem.kOutB).load(first, count), products);
    line(problem.kGradOutA).store(first, count, shares.a == 0 ? Floats{} : grad_out * shares.a);
    line(problem.kGradOutB).store(first, count, shares.b == 0 ? Floats{} : grad_out * shares.b);
  });
  problem.store_lse_gradients(offsets, shares, sum_lanes(products));
}

template <class T>
Status merge_backward(const MergeAttentionBackwardArgs<T>& args, Cpu cpu) {
  return run_checked(args, cpu, [cpu](const MergeGradientProblem& problem, auto type) {
    return parallel_for(cpu, {problem.rows.count, 5 * problem.width}, [&](int64_t row, float*) {
      find_merge_gradients<typename decltype(type)::type>(problem, row);
    });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::fmha
