#include "cuda/runtime.h"
#include "surekern/topp.cuh"

void surekern::compiled::fill_topp(Kernels<Cuda>& kernels) {
  kernels.sample = sample;
  kernels.filtered_probs = filtered_probs;
  kernels.setup_slots = setup_slots;
  kernels.sample_slots = sample_slots;
}
