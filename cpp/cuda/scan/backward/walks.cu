#include "surekern/scan/backward/chunked/walks.cuh"

namespace surekern::detail::scan {
template Status launch_walks<Rule::selective, SUREKERN_ELEMENT>(const GradientParams&, const GpuFacts&, Cuda);
template Status launch_walks<Rule::delta, SUREKERN_ELEMENT>(const GradientParams&, const GpuFacts&, Cuda);
}  // namespace surekern::detail::scan
