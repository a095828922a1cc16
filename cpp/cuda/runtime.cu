#include "cuda/runtime.h"
#include "surekern/cuda/launch.cuh"

namespace surekern::compiled {

using detail::cuda_status;

void act_as_smallest_gpu(bool acts) { detail::acts_as_smallest_gpu = acts; }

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

Status stream_id(Cuda cuda, uint64_t& id) {
  unsigned long long found = 0;
  SUREKERN_TRY(cuda_status(cudaStreamGetId(cuda.stream, &found), "identifying the stream"));
  id = found;
  return {};
}

Status wait_for(Cuda cuda) {
  return cuda_status(cudaStreamSynchronize(cuda.stream), "waiting for the stream");
}

Status wait_for_device() { return cuda_status(cudaDeviceSynchronize(), "waiting for the device"); }

Status copy_bytes(void* to, const void* from, size_t bytes, Cuda cuda) {
  return cuda_status(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda.stream), "copying values");
}

Status allocate(void*& memory, size_t bytes, Cuda cuda) {
  return cuda_status(cudaMallocAsync(&memory, bytes, cuda.stream), "allocating scratch memory");
}

void release(void* memory, Cuda cuda) { cudaFreeAsync(memory, cuda.stream); }

namespace {

/// Without this, an allocation on any thread would end a capture, and Python frees objects at any time.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace

Status allocate_zeros(void*& memory, size_t bytes) {
  const BesideCapture beside;
  cudaStream_t stream;
  SUREKERN_TRY(cuda_status(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream"));
  cudaError_t error = cudaMalloc(&memory, bytes);
  if (error == cudaSuccess) error = cudaMemsetAsync(memory, 0, bytes, stream);
  if (error == cudaSuccess) error = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  return cuda_status(error, "allocating memory");
}

Status release_when_idle(void* memory) {
  const BesideCapture beside;
  return cuda_status(cudaFree(memory), "freeing memory");
}

Event::~Event() {
  if (event_) cudaEventDestroy(event_);
}

Status Event::record(Cuda cuda) {
  if (!event_)
    SUREKERN_TRY(cuda_status(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "creating an event"));
  return cuda_status(cudaEventRecord(event_, cuda.stream), "recording an event");
}

Status Event::hold_back(Cuda cuda) const {
  return event_ ? cuda_status(cudaStreamWaitEvent(cuda.stream, event_), "ordering two streams") : Status{};
}

}  // namespace surekern::compiled
