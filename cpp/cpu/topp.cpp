#include "families/topp.h"

template void surekern::compiled::fill_topp<surekern::Cpu>(Kernels&);
