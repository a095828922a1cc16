#pragma once

#include "kernels.h"
#include "surekern/conv1d.cuh"

template <class Device>
void surekern::compiled::fill_conv1d(Kernels<Device>& kernels) {
  kernels.causal_conv1d = causal_conv1d;
  kernels.causal_conv1d_update = causal_conv1d_update;
  kernels.causal_conv1d_backward = causal_conv1d_backward;
}
