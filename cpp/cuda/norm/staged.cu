#include "surekern/norm/staged.cuh"

namespace surekern::detail::norm {
template Status launch_staged<SUREKERN_ELEMENT>(const NormProblem&, const NormPlan&, Cuda);
}
