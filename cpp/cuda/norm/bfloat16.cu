#include "surekern/norm/cuda.cuh"

namespace surekern::detail {
template Status launch_norm<BFloat16>(const NormProblem&, Cuda);
}
