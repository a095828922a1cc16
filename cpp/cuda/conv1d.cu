#include "families/conv1d.h"

// The gradients are a unit of their own, so that the two build in parallel.
namespace surekern::detail {
extern template Status convolve_backward(const Conv1dBackwardArgs<>&, Cuda);
}

template void surekern::compiled::fill_conv1d(Kernels<Cuda>&);
