#include "surekern/fmha/merge/cuda.cuh"

namespace surekern::detail::fmha {
template Status merge(const MergeAttentionArgs<>&, Cuda);
template Status merge_backward(const MergeAttentionBackwardArgs<>&, Cuda);
}  // namespace surekern::detail::fmha
