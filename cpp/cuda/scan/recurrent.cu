#include "surekern/scan/recurrent/kernel.cuh"

namespace surekern::detail::scan {
template Status launch_recurrent<Rule::selective>(const ScanParams&, Cuda);
template Status launch_recurrent<Rule::by_entry>(const ScanParams&, Cuda);
template Status launch_recurrent<Rule::delta>(const ScanParams&, Cuda);
}  // namespace surekern::detail::scan
