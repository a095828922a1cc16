#include "families/scan.h"

template void surekern::compiled::fill_scan<surekern::Cpu>(Kernels&);
