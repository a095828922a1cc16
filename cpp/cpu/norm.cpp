#include "families/norm.h"

template void surekern::compiled::fill_norm<surekern::Cpu>(Kernels&);
