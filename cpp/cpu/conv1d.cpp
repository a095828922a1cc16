#include "families/conv1d.h"

template void surekern::compiled::fill_conv1d<surekern::Cpu>(Kernels&);
