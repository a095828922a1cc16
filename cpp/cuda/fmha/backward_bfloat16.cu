#include "surekern/fmha/backward/cuda.cuh"

namespace surekern::detail {
template Status launch_passes<BFloat16>(GradientProblem&, AttentionKernel, void*, Cuda);
}
