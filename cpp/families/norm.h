#pragma once

#include "kernels.h"
#include "surekern/norm.cuh"

template <class Device>
void surekern::compiled::fill_norm(Kernels& kernels) {
  kernels.rms_norm.on(Device{}) = rms_norm;
  kernels.layer_norm.on(Device{}) = layer_norm;
  kernels.add_rms_norm.on(Device{}) = add_rms_norm;
  kernels.add_layer_norm.on(Device{}) = add_layer_norm;
  kernels.gated_rms_norm.on(Device{}) = gated_rms_norm;
  kernels.rms_norm_backward.on(Device{}) = rms_norm_backward;
  kernels.layer_norm_backward.on(Device{}) = layer_norm_backward;
  kernels.add_rms_norm_backward.on(Device{}) = add_rms_norm_backward;
  kernels.add_layer_norm_backward.on(Device{}) = add_layer_norm_backward;
  kernels.gated_rms_norm_backward.on(Device{}) = gated_rms_norm_backward;
}
