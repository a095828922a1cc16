#include "surekern/fmha/backward/cuda.cuh"

namespace surekern::detail {
template Status launch_passes<Float16>(GradientProblem&, AttentionKernel, void*, Cuda);
}
