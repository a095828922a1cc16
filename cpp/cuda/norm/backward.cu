#include "surekern/norm/backward/cuda.cuh"

namespace surekern::detail::norm {
template Status launch_norm_gradients<SUREKERN_ELEMENT>(const NormGradientProblem&, void*, Cuda);
}
