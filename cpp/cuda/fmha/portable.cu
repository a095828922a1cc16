#include "surekern/fmha/portable/kernel.cuh"

namespace surekern::detail::fmha {
template Status launch_portable<SUREKERN_ELEMENT>(const AttentionProblem&, TileWorkspace, const GpuFacts&,
                                                  Cuda);
}
