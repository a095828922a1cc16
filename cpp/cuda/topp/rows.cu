#include "surekern/topp/cuda.cuh"

namespace surekern::detail::topp {
template Status launch_sampling<SUREKERN_ELEMENT, Draws>(const SamplingProblem&, Cuda);
template Status launch_sampling<SUREKERN_ELEMENT, Probabilities>(const SamplingProblem&, Cuda);
template Status launch_sampling<SUREKERN_ELEMENT, TopLogprobs>(const SamplingProblem&, Cuda);
template Status launch_sampling<SUREKERN_ELEMENT, TokenLogprobs>(const SamplingProblem&, Cuda);
template Status launch_sampling<SUREKERN_ELEMENT, Verification>(const VerifyProblem&, Cuda);
}  // namespace surekern::detail::topp
