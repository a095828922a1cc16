// Compiled once for each instruction set, which SUREKERN_FILL names.
#include "kernels.h"

void SUREKERN_FILL(surekern::compiled::Kernels<surekern::Cpu>& kernels) { surekern::compiled::fill(kernels); }
