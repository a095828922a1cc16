// Takes the place of the CUDA units in a CPU-only build. A call on a GPU stops at `switch_device`.
#include "cuda/runtime.h"
#include "kernels.h"

void surekern_fill_cuda(surekern::compiled::Kernels&) {}

namespace surekern::compiled {
namespace {

Status no_cuda() {
  return {
      Status::Code::cuda_failure,
      "the arrays are on a GPU, but this build of surekern is CPU only; put nvcc on the PATH and install it "
      "again from its source folder: SUREKERN_CUDA=ON pip install --force-reinstall --no-deps ."};
}

}  // namespace

void act_as_smallest_gpu(bool) {}
std::vector<GpuDescription> visible_gpus() { return {}; }
Status switch_device(int, int&) { return no_cuda(); }
Status is_capturing(Cuda, bool&) { return no_cuda(); }
Status stream_id(Cuda, uint64_t&) { return no_cuda(); }
Status wait_for(Cuda) { return no_cuda(); }
Status copy_bytes(void*, const void*, size_t, Cuda) { return no_cuda(); }
Status allocate(void*&, size_t, Cuda) { return no_cuda(); }
void release(void*, Cuda) {}
Status wait_for_device() { return no_cuda(); }
Status allocate_zeros(void*&, size_t) { return no_cuda(); }
Status release_when_idle(void*) { return no_cuda(); }
Event::~Event() = default;
Status Event::record(Cuda) { return no_cuda(); }
Status Event::hold_back(Cuda) const { return {}; }

}  // namespace surekern::compiled
