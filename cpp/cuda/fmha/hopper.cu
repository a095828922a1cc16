#include "surekern/fmha/hopper/kernel.cuh"

namespace surekern::detail::fmha {
template Status launch_hopper<SUREKERN_ELEMENT>(const AttentionProblem&, TileWorkspace, const GpuFacts&,
                                                Cuda);
}
