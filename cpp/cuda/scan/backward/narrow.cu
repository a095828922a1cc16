#include "surekern/scan/backward/narrow/kernel.cuh"

namespace surekern::detail::scan {
template Status launch_narrow_gradients<SUREKERN_ELEMENT>(const GradientParams&, const GpuFacts&, Cuda);
}  // namespace surekern::detail::scan
