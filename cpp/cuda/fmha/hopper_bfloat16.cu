#include "surekern/fmha/hopper/kernel.cuh"

namespace surekern::detail {
template Status launch_hopper<BFloat16>(const AttentionProblem&, TileWorkspace, Cuda, bool&);
}
