#include "surekern/fmha/general/kernel.cuh"

namespace surekern::detail::fmha {
template Status launch_general<float>(AttentionProblem, TileWorkspace, Cuda);
template Status launch_general<Float16>(AttentionProblem, TileWorkspace, Cuda);
template Status launch_general<BFloat16>(AttentionProblem, TileWorkspace, Cuda);
}  // namespace surekern::detail::fmha
