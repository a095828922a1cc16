#include "families/fmha.h"

// The tensor core kernels take longest to build, so each kind and type is a unit of its own, in fmha/.
namespace surekern::detail {
extern template Status launch_decoding<Float16>(const AttentionProblem&, const DecodingShape&, void*, Cuda,
                                                bool&);
extern template Status launch_decoding<BFloat16>(const AttentionProblem&, const DecodingShape&, void*, Cuda,
                                                 bool&);
extern template Status launch_hopper<Float16>(const AttentionProblem&, TileWorkspace, Cuda, bool&);
extern template Status launch_hopper<BFloat16>(const AttentionProblem&, TileWorkspace, Cuda, bool&);
extern template Status launch_portable<Float16>(const AttentionProblem&, TileWorkspace, Cuda);
extern template Status launch_portable<BFloat16>(const AttentionProblem&, TileWorkspace, Cuda);
extern template Status launch_passes<Float16>(GradientProblem&, AttentionKernel, void*, Cuda);
extern template Status launch_passes<BFloat16>(GradientProblem&, AttentionKernel, void*, Cuda);
}  // namespace surekern::detail

template void surekern::compiled::fill_fmha(Kernels<Cuda>&);
