#include "families/norm.h"

template void surekern::compiled::fill_norm(Kernels<Cpu>&);
