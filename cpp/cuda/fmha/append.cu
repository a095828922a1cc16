#include "surekern/fmha/append/cuda.cuh"

namespace surekern::detail::fmha {
template Status append_tokens(const AppendKvArgs<>&, Cuda);
}
