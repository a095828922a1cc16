#pragma once

#include "kernels.h"
#include "surekern/topp.cuh"

template <class Device>
void surekern::compiled::fill_topp(Kernels<Device>& kernels) {
  kernels.sample = sample;
  kernels.filtered_probs = filtered_probs;
  kernels.setup_slots = setup_slots;
  kernels.sample_slots = sample_slots;
}
