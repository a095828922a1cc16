#include "surekern/fmha/portable.cuh"

namespace surekern::detail::fmha {
template Status launch_portable<SUREKERN_ELEMENT>(const AttentionProblem&, TileWorkspace, const GpuFacts&,
                                                  Cuda);
}
