// Chooses and launches a norm kernel.
#pragma once

#include "surekern/norm/general.cuh"
#include "surekern/norm/resident.cuh"

namespace surekern::detail {

template <class T, class Total, bool kCentres>
Status launch_norm(const NormProblem& problem, Cuda cuda) {
  const NormPlan plan = plan_norm(problem);
  const Grid grid{plan.blocks, dim3(plan.threads_per_row, plan.rows_per_block)};
  if (!plan.resident) return launch<norm_general_kernel<T, Total, kCentres>>(grid, cuda, problem);
  const DType weight_type = problem.weight ? problem.weight.dtype
                            : problem.bias ? problem.bias.dtype
                                           : dtype_of<T>();
  return dispatch_same_or_float32<T>(weight_type, [&](auto weight) {
    return launch<norm_resident_kernel<T, Total, typename decltype(weight)::type, kCentres>>(grid, cuda,
                                                                                             problem);
  });
}

template <class T>
Status norm(const NormArgs<T>& args, NormKind kind, Cuda cuda) {
  return run_checked(args, kind, [cuda](const NormProblem& problem, auto type) {
    using Element = typename decltype(type)::type;
    return dispatch_same_or_float32<Element>(problem.total_type(), [&](auto total) {
      using Total = typename decltype(total)::type;
      return problem.centres ? launch_norm<Element, Total, true>(problem, cuda)
                             : launch_norm<Element, Total, false>(problem, cuda);
    });
  });
}

}  // namespace surekern::detail
