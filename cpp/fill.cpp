// Compiled for CUDA and for each instruction set. The build names the function, the device and the families.
#include "kernels.h"

void SUREKERN_FILL(surekern::compiled::Kernels& kernels) {
  using namespace surekern::compiled;
  using Device = surekern::SUREKERN_FILLED_DEVICE;
  for (auto fill : {SUREKERN_FAMILIES}) fill(kernels);
}
