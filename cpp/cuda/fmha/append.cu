#include "surekern/fmha/append/cuda.cuh"

namespace surekern::detail {
template Status append_tokens(const AppendKvArgs<>&, Cuda);
}
