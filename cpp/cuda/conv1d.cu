#include "cuda/runtime.h"
#include "surekern/conv1d.cuh"

void surekern::compiled::fill_conv1d(Kernels<Cuda>& kernels) {
  kernels.causal_conv1d = causal_conv1d;
  kernels.causal_conv1d_update = causal_conv1d_update;
  kernels.causal_conv1d_backward = causal_conv1d_backward;
}
