#include "families/scan.h"

// The larger kernels are built in scan/.
namespace surekern::detail::scan {
extern template Status launch_recurrent<Rule::selective>(const ScanParams&, Cuda);
extern template Status launch_recurrent<Rule::by_entry>(const ScanParams&, Cuda);
extern template Status launch_recurrent<Rule::delta>(const ScanParams&, Cuda);
extern template Status launch_step<Rule::selective, BFloat16>(const ScanProblem&, Cuda);
extern template Status launch_step<Rule::selective, Float16>(const ScanProblem&, Cuda);
extern template Status launch_step<Rule::by_entry, BFloat16>(const ScanProblem&, Cuda);
extern template Status launch_step<Rule::by_entry, Float16>(const ScanProblem&, Cuda);
extern template Status launch_step<Rule::delta, BFloat16>(const ScanProblem&, Cuda);
extern template Status launch_step<Rule::delta, Float16>(const ScanProblem&, Cuda);
extern template Status launch_chunked<SelectiveChunk, BFloat16>(const ScanParams&, Cuda);
extern template Status launch_chunked<SelectiveChunk, Float16>(const ScanParams&, Cuda);
extern template Status launch_chunked<DeltaChunk, BFloat16>(const ScanParams&, Cuda);
extern template Status launch_chunked<DeltaChunk, Float16>(const ScanParams&, Cuda);
extern template Status launch_general_gradients<Rule::selective>(const GradientParams&, Cuda);
extern template Status launch_general_gradients<Rule::by_entry>(const GradientParams&, Cuda);
extern template Status launch_general_gradients<Rule::delta>(const GradientParams&, Cuda);
extern template Status launch_narrow_gradients<BFloat16>(const GradientParams&, const GpuFacts&, Cuda);
extern template Status launch_narrow_gradients<Float16>(const GradientParams&, const GpuFacts&, Cuda);
extern template Status launch_narrow_gradients<float>(const GradientParams&, const GpuFacts&, Cuda);
extern template Status launch_walks<Rule::selective, BFloat16>(const GradientParams&, const GpuFacts&, Cuda);
extern template Status launch_walks<Rule::selective, Float16>(const GradientParams&, const GpuFacts&, Cuda);
extern template Status launch_walks<Rule::delta, BFloat16>(const GradientParams&, const GpuFacts&, Cuda);
extern template Status launch_walks<Rule::delta, Float16>(const GradientParams&, const GpuFacts&, Cuda);
extern template Status launch_spans<Rule::selective, BFloat16>(const GradientParams&, const GpuFacts&, Cuda);
extern template Status launch_spans<Rule::selective, Float16>(const GradientParams&, const GpuFacts&, Cuda);
extern template Status launch_spans<Rule::delta, BFloat16>(const GradientParams&, const GpuFacts&, Cuda);
extern template Status launch_spans<Rule::delta, Float16>(const GradientParams&, const GpuFacts&, Cuda);
}  // namespace surekern::detail::scan

template void surekern::compiled::fill_scan<surekern::Cuda>(Kernels&);
