#include "surekern/fmha/backward/general.cuh"

namespace surekern::detail::fmha {
template Status launch_general_passes<float>(const GradientProblem&, Cuda);
template Status launch_general_passes<Float16>(const GradientProblem&, Cuda);
template Status launch_general_passes<BFloat16>(const GradientProblem&, Cuda);
}  // namespace surekern::detail::fmha
