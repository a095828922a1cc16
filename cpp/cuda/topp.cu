#include "cuda/runtime.h"
#include "surekern/topp.cuh"

void surekern::compiled::fill_topp(Kernels<Cuda>& kernels) {
  kernels.sample = sample;
  kernels.filtered_probs = filtered_probs;
}
