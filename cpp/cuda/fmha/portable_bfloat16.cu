#include "surekern/fmha/portable.cuh"

namespace surekern::detail {
template Status launch_portable<BFloat16>(const AttentionProblem&, TileWorkspace, Cuda);
}
