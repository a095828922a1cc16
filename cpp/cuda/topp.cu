#include "families/topp.h"

// The kernels that rank rows are built in topp/.
namespace surekern::detail::topp {
#define BUILT_FOR(T)                                                                      \
  extern template Status launch_sampling<T, Draws>(const SamplingProblem&, Cuda);         \
  extern template Status launch_sampling<T, Probabilities>(const SamplingProblem&, Cuda); \
  extern template Status launch_sampling<T, TopLogprobs>(const SamplingProblem&, Cuda);   \
  extern template Status launch_sampling<T, TokenLogprobs>(const SamplingProblem&, Cuda); \
  extern template Status launch_sampling<T, Verification>(const VerifyProblem&, Cuda)
BUILT_FOR(float);
BUILT_FOR(Float16);
BUILT_FOR(BFloat16);
}  // namespace surekern::detail::topp

template void surekern::compiled::fill_topp<surekern::Cuda>(Kernels&);
