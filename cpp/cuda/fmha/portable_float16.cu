#include "surekern/fmha/portable.cuh"

namespace surekern::detail {
template Status launch_portable<Float16>(const AttentionProblem&, TileWorkspace, Cuda);
}
