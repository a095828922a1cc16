// Chooses and launches a norm kernel.
#pragma once

#include "surekern/norm/resident.cuh"
#include "surekern/norm/staged.cuh"

namespace surekern::detail {

template <class Types, class Weight>
Status launch_norm_kernel(const NormProblem& problem, Cuda cuda) {
  constexpr auto kResident = norm_resident_kernel<Types, Weight, NormKernel::resident>;
  KernelFacts facts;
  SUREKERN_TRY(kernel_facts<kResident>(facts));
  const NormPlan plan = plan_norm(problem, facts.gpu);
  const Grid grid{plan.blocks, dim3(plan.threads_per_row, plan.rows_per_block), plan.shared_bytes,
                  plan.blocks_per_row};
  switch (plan.kernel) {
    case NormKernel::resident:
      return launch<kResident>(grid, cuda, problem, plan);
    case NormKernel::spread:
      return launch<norm_resident_kernel<Types, Weight, NormKernel::spread>>(grid, cuda, problem, plan);
    case NormKernel::in_rounds:
      return launch<norm_resident_kernel<Types, typename Types::T, NormKernel::in_rounds>>(grid, cuda,
                                                                                           problem, plan);
    case NormKernel::staged:
      return launch<norm_staged_kernel<Types, typename Types::T, false>>(grid, cuda, problem, plan);
    default:
      return launch<norm_staged_kernel<Types, Weight, true>>(grid, cuda, problem, plan);
  }
}

template <class T>
Status launch_norm(const NormProblem& problem, Cuda cuda) {
  return dispatch_norm_types<T>(problem, [&](auto types) {
    return dispatch_same_or_float32<T>(problem.column_type(), [&](auto weight) {
      return launch_norm_kernel<decltype(types), typename decltype(weight)::type>(problem, cuda);
    });
  });
}

template <class T>
Status norm(const NormArgs<T>& args, NormKind kind, Cuda cuda) {
  return run_checked(args, kind, cuda, [cuda](const NormProblem& problem, auto type) {
    return launch_norm<typename decltype(type)::type>(problem, cuda);
  });
}

}  // namespace surekern::detail
