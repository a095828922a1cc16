#include "surekern/fmha/backward/portable/kernel.cuh"

namespace surekern::detail::fmha {
template Status launch_portable_passes<SUREKERN_ELEMENT>(const GradientProblem&, const Strided<3>&,
                                                         const GpuFacts&, Cuda);
}
