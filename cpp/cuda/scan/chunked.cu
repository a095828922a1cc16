#include "surekern/scan/chunked/kernel.cuh"

namespace surekern::detail::scan {
template Status launch_chunked<SelectiveChunk, SUREKERN_ELEMENT>(const ScanParams&, Cuda);
template Status launch_chunked<DeltaChunk, SUREKERN_ELEMENT>(const ScanParams&, Cuda);
}  // namespace surekern::detail::scan
