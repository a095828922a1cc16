#include "surekern/norm/buffered.cuh"

namespace surekern::detail::norm {
template Status launch_buffered<SUREKERN_ELEMENT>(const NormProblem&, const NormPlan&, Cuda);
}
