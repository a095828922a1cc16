#include "surekern/norm/backward/cuda.cuh"

namespace surekern::detail {
template Status launch_norm_gradients<BFloat16>(const NormGradientProblem&, void*, Cuda);
}
