#include "cuda/runtime.h"
#include "surekern/fmha.cuh"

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
}  // namespace surekern::detail

void surekern::compiled::fill_fmha(Kernels<Cuda>& kernels) {
  kernels.attention = attention;
  kernels.varlen_attention = varlen_attention;
  kernels.paged_attention = paged_attention;
  kernels.append_kv = append_kv;
  kernels.merge_attention = merge_attention;
}
