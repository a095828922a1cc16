#include "families/fmha.h"

template void surekern::compiled::fill_fmha(Kernels<Cpu>&);
