#include "surekern/scan/recurrent/step.cuh"

namespace surekern::detail::scan {
template Status launch_step<Rule::selective, SUREKERN_ELEMENT>(const ScanProblem&, Cuda);
template Status launch_step<Rule::by_entry, SUREKERN_ELEMENT>(const ScanProblem&, Cuda);
template Status launch_step<Rule::delta, SUREKERN_ELEMENT>(const ScanProblem&, Cuda);
}  // namespace surekern::detail::scan
