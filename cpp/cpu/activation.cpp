#include "families/activation.h"

template void surekern::compiled::fill_activation<surekern::Cpu>(Kernels&);
