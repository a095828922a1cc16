#pragma once

#include "kernels.h"
#include "surekern/activation.cuh"

template <class Device>
void surekern::compiled::fill_activation(Kernels& kernels) {
  kernels.gated_activation.on(Device{}) = gated_activation;
  kernels.gated_activation_backward.on(Device{}) = gated_activation_backward;
}
