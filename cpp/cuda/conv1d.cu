#include "families/conv1d.h"

// The kernels are built in conv1d/.
namespace surekern::detail::conv1d {
#define BUILT_FOR_TAPS(T, taps)                                                       \
  extern template Status launch_along_time<T, taps>(const Conv1dProblem&, Cuda);      \
  extern template Status launch_across_channels<T, taps>(const Conv1dProblem&, Cuda); \
  extern template Status launch_ends<T, taps>(const Conv1dProblem&, Cuda)
#define BUILT_FOR(T)                \
  BUILT_FOR_TAPS(T, 4);             \
  BUILT_FOR_TAPS(T, kMaxConvWidth); \
  extern template Status launch_step<T>(const Conv1dProblem&, StepLayout, Cuda)
BUILT_FOR(float);
BUILT_FOR(Float16);
BUILT_FOR(BFloat16);
extern template Status convolve_backward(const Conv1dBackwardArgs<>&, Cuda);
}  // namespace surekern::detail::conv1d

template void surekern::compiled::fill_conv1d<surekern::Cuda>(Kernels&);
