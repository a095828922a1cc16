#include "surekern/fmha/decode/kernel.cuh"

namespace surekern::detail {
template Status launch_decoding<Float16>(const AttentionProblem&, const DecodingShape&, void*, Cuda, bool&);
}
