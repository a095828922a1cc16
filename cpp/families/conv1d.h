#pragma once

#include "kernels.h"
#include "surekern/conv1d.cuh"

template <class Device>
void surekern::compiled::fill_conv1d(Kernels& kernels) {
  kernels.causal_conv1d.on(Device{}) = causal_conv1d;
  kernels.causal_conv1d_update.on(Device{}) = causal_conv1d_update;
  kernels.causal_conv1d_backward.on(Device{}) = causal_conv1d_backward;
}
