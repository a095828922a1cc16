// Chooses a norm kernel.
#pragma once

#include "surekern/norm/buffered.cuh"
#include "surekern/norm/resident.cuh"

namespace surekern::detail::norm {

template <class T>
Status normalise(const NormArgs<T>& args, Function function, Cuda cuda) {
  return run_checked(args, function, cuda, [cuda](const NormProblem& problem, auto type) -> Status {
    using Element = typename decltype(type)::type;
    KernelFacts facts;
    SUREKERN_TRY(resident_facts<Element>(problem, facts));
    const NormPlan plan = plan_norm(problem, facts.gpu);
    return plan.kernel == NormKernel::buffered || plan.kernel == NormKernel::general
               ? launch_buffered<Element>(problem, plan, cuda)
               : launch_resident<Element>(problem, plan, cuda);
  });
}

}  // namespace surekern::detail::norm
