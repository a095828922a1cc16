#include "surekern/conv1d/across_channels.cuh"

namespace surekern::detail::conv1d {
template Status launch_across_channels<float, 4>(const Conv1dProblem&, Cuda);
template Status launch_across_channels<float, kMaxConvWidth>(const Conv1dProblem&, Cuda);
template Status launch_across_channels<Float16, 4>(const Conv1dProblem&, Cuda);
template Status launch_across_channels<Float16, kMaxConvWidth>(const Conv1dProblem&, Cuda);
template Status launch_across_channels<BFloat16, 4>(const Conv1dProblem&, Cuda);
template Status launch_across_channels<BFloat16, kMaxConvWidth>(const Conv1dProblem&, Cuda);
}  // namespace surekern::detail::conv1d
