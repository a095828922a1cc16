#include "surekern/conv1d/along_time.cuh"

namespace surekern::detail::conv1d {
template Status launch_along_time<float, 4>(const Conv1dProblem&, Cuda);
template Status launch_along_time<float, kMaxConvWidth>(const Conv1dProblem&, Cuda);
template Status launch_along_time<Float16, 4>(const Conv1dProblem&, Cuda);
template Status launch_along_time<Float16, kMaxConvWidth>(const Conv1dProblem&, Cuda);
template Status launch_along_time<BFloat16, 4>(const Conv1dProblem&, Cuda);
template Status launch_along_time<BFloat16, kMaxConvWidth>(const Conv1dProblem&, Cuda);
}  // namespace surekern::detail::conv1d
