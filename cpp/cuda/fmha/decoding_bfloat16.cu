#include "surekern/fmha/decode/kernel.cuh"

namespace surekern::detail {
template Status launch_decoding<BFloat16>(const AttentionProblem&, const DecodingShape&, void*, Cuda, bool&);
}
