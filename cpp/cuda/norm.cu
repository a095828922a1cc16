#include "families/norm.h"

// Each 16-bit type is a unit of its own, in norm/, so that they build in parallel.
namespace surekern::detail {
extern template Status launch_norm<Float16>(const NormProblem&, Cuda);
extern template Status launch_norm<BFloat16>(const NormProblem&, Cuda);
extern template Status launch_norm_gradients<Float16>(const NormGradientProblem&, void*, Cuda);
extern template Status launch_norm_gradients<BFloat16>(const NormGradientProblem&, void*, Cuda);
}  // namespace surekern::detail

template void surekern::compiled::fill_norm(Kernels<Cuda>&);
