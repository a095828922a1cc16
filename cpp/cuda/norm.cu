#include "families/norm.h"

// The kernels are built in norm/.
namespace surekern::detail::norm {
#define BUILT_FOR(T)                                                                    \
  extern template Status resident_facts<T>(const NormProblem&, KernelFacts&);           \
  extern template Status launch_resident<T>(const NormProblem&, const NormPlan&, Cuda); \
  extern template Status launch_buffered<T>(const NormProblem&, const NormPlan&, Cuda); \
  extern template Status launch_norm_gradients<T>(const NormGradientProblem&, void*, Cuda)
BUILT_FOR(float);
BUILT_FOR(Float16);
BUILT_FOR(BFloat16);
}  // namespace surekern::detail::norm

template void surekern::compiled::fill_norm<surekern::Cuda>(Kernels&);
