#include "surekern/scan/backward/general/kernels.cuh"

namespace surekern::detail::scan {
template Status launch_general_gradients<Rule::selective>(const GradientParams&, Cuda);
template Status launch_general_gradients<Rule::by_entry>(const GradientParams&, Cuda);
template Status launch_general_gradients<Rule::delta>(const GradientParams&, Cuda);
}  // namespace surekern::detail::scan
