#include "surekern/norm/resident.cuh"

namespace surekern::detail::norm {
template Status resident_facts<SUREKERN_ELEMENT>(const NormProblem&, KernelFacts&);
template Status launch_resident<SUREKERN_ELEMENT>(const NormProblem&, const NormPlan&, Cuda);
}  // namespace surekern::detail::norm
