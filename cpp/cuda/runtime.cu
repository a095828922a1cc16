#include "cuda/runtime.h"
#include "surekern/cuda/launch.cuh"

namespace surekern::compiled {

using detail::cuda_status;

std::vector<GpuDescription> visible_gpus() {
  std::vector<GpuDescription> gpus;
  int count = 0;
  if (!cuda_status(cudaGetDeviceCount(&count), "counting devices")) return gpus;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties;
    if (!cuda_status(cudaGetDeviceProperties(&properties, device), "describing a device")) break;
    gpus.push_back({properties.name, properties.major, properties.minor});
  }
  return gpus;
}

Status switch_device(int device, int& previous) {
  SUREKERN_TRY(cuda_status(cudaGetDevice(&previous), "finding the current device"));
  return device == previous ? Status{}
                            : cuda_status(cudaSetDevice(device), "switching to the arrays' device");
}

Status is_capturing(Cuda cuda, bool& capturing) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  SUREKERN_TRY(
      cuda_status(cudaStreamIsCapturing(cuda.stream, &status), "asking whether a graph is being captured"));
  capturing = status != cudaStreamCaptureStatusNone;
  return {};
}

Status wait_for(Cuda cuda) {
  return cuda_status(cudaStreamSynchronize(cuda.stream), "waiting for the stream");
}

Status copy_bytes(void* to, const void* from, size_t bytes, Cuda cuda) {
  return cuda_status(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda.stream), "copying values");
}

Status allocate(void*& memory, size_t bytes, Cuda cuda) {
  return cuda_status(cudaMallocAsync(&memory, bytes, cuda.stream), "allocating scratch memory");
}

void release(void* memory, Cuda cuda) { cudaFreeAsync(memory, cuda.stream); }

}  // namespace surekern::compiled
