#include "surekern/scan/backward/chunked/spans.cuh"

namespace surekern::detail::scan {
template Status launch_spans<Rule::selective, SUREKERN_ELEMENT>(const GradientParams&, const GpuFacts&, Cuda);
template Status launch_spans<Rule::delta, SUREKERN_ELEMENT>(const GradientParams&, const GpuFacts&, Cuda);
}  // namespace surekern::detail::scan
