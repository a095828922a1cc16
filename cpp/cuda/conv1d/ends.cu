#include "surekern/conv1d/ends.cuh"

namespace surekern::detail::conv1d {
template Status launch_ends<float, 4>(const Conv1dProblem&, Cuda);
template Status launch_ends<float, kMaxConvWidth>(const Conv1dProblem&, Cuda);
template Status launch_ends<Float16, 4>(const Conv1dProblem&, Cuda);
template Status launch_ends<Float16, kMaxConvWidth>(const Conv1dProblem&, Cuda);
template Status launch_ends<BFloat16, 4>(const Conv1dProblem&, Cuda);
template Status launch_ends<BFloat16, kMaxConvWidth>(const Conv1dProblem&, Cuda);
}  // namespace surekern::detail::conv1d
