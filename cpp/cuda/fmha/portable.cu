#include "surekern/fmha/portable.cuh"

namespace surekern::detail {
template Status launch_portable<SUREKERN_ELEMENT>(const AttentionProblem&, TileWorkspace, const GpuFacts&,
                                                  Cuda);
}
