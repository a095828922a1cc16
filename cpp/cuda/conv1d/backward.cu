#include "surekern/conv1d/backward/cuda.cuh"

namespace surekern::detail::conv1d {
template Status convolve_backward(const Conv1dBackwardArgs<>&, Cuda);
}
