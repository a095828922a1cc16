#include "cuda/runtime.h"
#include "surekern/norm.cuh"

// Each 16-bit type is a unit of its own, in norm/, so that they build in parallel.
namespace surekern::detail {
extern template Status launch_norm<Float16>(const NormProblem&, Cuda);
extern template Status launch_norm<BFloat16>(const NormProblem&, Cuda);
extern template Status launch_norm_gradients<Float16>(const NormGradientProblem&, void*, Cuda);
extern template Status launch_norm_gradients<BFloat16>(const NormGradientProblem&, void*, Cuda);
}  // namespace surekern::detail

void surekern::compiled::fill_norm(Kernels<Cuda>& kernels) {
  kernels.rms_norm = rms_norm;
  kernels.layer_norm = layer_norm;
  kernels.add_rms_norm = add_rms_norm;
  kernels.add_layer_norm = add_layer_norm;
  kernels.gated_rms_norm = gated_rms_norm;
  kernels.rms_norm_backward = rms_norm_backward;
  kernels.layer_norm_backward = layer_norm_backward;
  kernels.add_rms_norm_backward = add_rms_norm_backward;
  kernels.add_layer_norm_backward = add_layer_norm_backward;
  kernels.gated_rms_norm_backward = gated_rms_norm_backward;
}
