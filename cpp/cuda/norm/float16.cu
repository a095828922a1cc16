#include "surekern/norm/cuda.cuh"

namespace surekern::detail {
template Status launch_norm<Float16>(const NormProblem&, Cuda);
}
