#include "surekern/fmha/decode/kernel.cuh"

namespace surekern::detail::fmha {
template Status launch_decoding<SUREKERN_ELEMENT>(const AttentionProblem&, const DecodingShape&, void*,
                                                  const GpuFacts&, Cuda);
}
