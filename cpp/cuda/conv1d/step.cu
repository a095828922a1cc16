#include "surekern/conv1d/step.cuh"

namespace surekern::detail::conv1d {
template Status launch_step<float>(const Conv1dProblem&, StepLayout, Cuda);
template Status launch_step<Float16>(const Conv1dProblem&, StepLayout, Cuda);
template Status launch_step<BFloat16>(const Conv1dProblem&, StepLayout, Cuda);
}  // namespace surekern::detail::conv1d
