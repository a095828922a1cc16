#include "families/rope.h"

template void surekern::compiled::fill_rope<surekern::Cpu>(Kernels&);
