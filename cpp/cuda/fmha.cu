#include "cuda/runtime.h"
#include "surekern/fmha.cuh"

void surekern::compiled::fill_fmha(Kernels<Cuda>& kernels) { kernels.attention = attention; }
