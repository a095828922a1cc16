#include "families/fmha.h"

template void surekern::compiled::fill_fmha<surekern::Cpu>(Kernels&);
