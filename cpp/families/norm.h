#pragma once

#include "kernels.h"
#include "surekern/norm.cuh"

template <class Device>
void surekern::compiled::fill_norm(Kernels<Device>& kernels) {
  kernels.rms_norm = rms_norm;
  kernels.layer_norm = layer_norm;
  kernels.add_rms_norm = add_rms_norm;
  kernels.add_layer_norm = add_layer_norm;
  kernels.gated_rms_norm = gated_rms_norm;
  kernels.rms_norm_backward = rms_norm_backward;
  kernels.layer_norm_backward = layer_norm_backward;
  kernels.add_rms_norm_backward = add_rms_norm_backward;
  kernels.add_layer_norm_backward = add_layer_norm_backward;
  kernels.gated_rms_norm_backward = gated_rms_norm_backward;
}
