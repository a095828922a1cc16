#include "surekern/fmha/backward/hopper/kernel.cuh"

namespace surekern::detail::fmha {
template Status launch_hopper_passes<SUREKERN_ELEMENT>(const GradientProblem&, const Strided<3>&, int*,
                                                       const GpuFacts&, Cuda);
}
