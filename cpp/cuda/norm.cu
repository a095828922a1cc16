#include "cuda/runtime.h"
#include "surekern/norm.cuh"

void surekern::compiled::fill_norm(Kernels<Cuda>& kernels) {
  kernels.rms_norm = rms_norm;
  kernels.layer_norm = layer_norm;
  kernels.add_rms_norm = add_rms_norm;
  kernels.add_layer_norm = add_layer_norm;
}
