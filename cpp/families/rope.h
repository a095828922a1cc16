#pragma once

#include "kernels.h"
#include "surekern/rope.cuh"

template <class Device>
void surekern::compiled::fill_rope(Kernels& kernels) {
  kernels.rope.on(Device{}) = rope;
  kernels.rope_backward.on(Device{}) = rope_backward;
}
