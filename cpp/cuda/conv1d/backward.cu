#include "surekern/conv1d/backward/cuda.cuh"

namespace surekern::detail {
template Status convolve_backward(const Conv1dBackwardArgs<>&, Cuda);
}
