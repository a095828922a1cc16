// Launching kernels, and the facts about a device and a kernel that a launch needs.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <mutex>

#include "surekern/core/device.h"
#include "surekern/core/status.h"
#include "surekern/cuda/log.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "surekern needs compute capability 8.0 or later: compile with -arch=sm_80 or higher"
#endif

namespace surekern::detail {

inline Status cuda_status(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Reported here, so it must not surface again in the caller's next check.
  return failure(Status::Code::cuda_failure, "CUDA failed while ", doing, ": ", cudaGetErrorString(error));
}

/// A value that is read once for each device, and constant from then on.
template <class Value>
class PerDevice {
 public:
  /// For the current device. `read(device, value)` is tried again by the next call if it fails.
  template <class Read>
  Status get(Value& value, Read read) {
    int device = 0;
    SUREKERN_TRY(cuda_status(cudaGetDevice(&device), "finding the current device"));
    if (device >= kCachedDevices) return read(device, value);
    if (!known_[device].load(std::memory_order_acquire)) {
      const std::lock_guard<std::mutex> lock(first_read_);
      if (!known_[device].load(std::memory_order_relaxed)) SUREKERN_TRY(read(device, values_[device]));
      known_[device].store(true, std::memory_order_release);
    }
    value = values_[device];
    return {};
  }

 private:
  static constexpr int kCachedDevices = 16;
  std::mutex first_read_;
  std::atomic<bool> known_[kCachedDevices] = {};
  Value values_[kCachedDevices] = {};
};

/// The current device as one kernel sees it: a feature counts only if the kernel was compiled with it.
struct KernelFacts {
  /// Its shared memory is what the kernel's static arrays leave.
  GpuFacts gpu;
  int static_bytes = 0, max_threads = 0;
  bool overlaps_launch = false;
};

/// For tests: any GPU then has only the shared memory of the smallest, and neither clusters nor wgmma.
inline std::atomic<bool> acts_as_smallest_gpu{false};

/// To the most there is: setting it for each launch would race between threads.
template <auto kKernel>
cudaError_t raise_shared_limit(const KernelFacts& facts) {
  return cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              facts.gpu.shared_bytes_per_block);
}

/// Hidden, because each shared library has its own copy of a kernel, whose limit must be raised separately.
template <auto kKernel>
[[gnu::visibility("hidden")]] Status true_kernel_facts(KernelFacts& result) {
  static PerDevice<KernelFacts> cache;
  return cache.get(result, [](int device, KernelFacts& facts) -> Status {
    const auto read = [device](cudaDeviceAttr attribute, int& value) {
      return cuda_status(cudaDeviceGetAttribute(&value, attribute, device), "reading the device's limits");
    };
    int shared_bytes = 0, l2_bytes = 0;
    SUREKERN_TRY(read(cudaDevAttrMultiProcessorCount, facts.gpu.multiprocessors));
    SUREKERN_TRY(read(cudaDevAttrMaxSharedMemoryPerBlockOptin, shared_bytes));
    SUREKERN_TRY(read(cudaDevAttrL2CacheSize, l2_bytes));
    cudaFuncAttributes kernel;
    SUREKERN_TRY(cuda_status(cudaFuncGetAttributes(&kernel, kKernel), "loading a kernel for this GPU"));
    facts.gpu.l2_bytes = l2_bytes;
    facts.static_bytes = int(kernel.sharedSizeBytes);
    facts.gpu.shared_bytes_per_block = shared_bytes - facts.static_bytes;
    facts.gpu.has_clusters = facts.overlaps_launch = kernel.ptxVersion >= 90;
    facts.max_threads = kernel.maxThreadsPerBlock;
    return cuda_status(raise_shared_limit<kKernel>(facts), "allowing a kernel its shared memory");
  });
}

inline KernelFacts within_test_limits(KernelFacts facts) {
  if (!acts_as_smallest_gpu.load(std::memory_order_relaxed)) return facts;
  facts.gpu.shared_bytes_per_block = kLeastSharedBytes - facts.static_bytes;
  facts.gpu.has_clusters = facts.gpu.has_wgmma = false;
  return facts;
}

/// Makes a block take as large a share of a multiprocessor's shared memory as it would there.
inline Status pad_as_on_smallest_gpu(const KernelFacts& facts, int& shared_bytes) {
  if (facts.static_bytes + shared_bytes > kLeastSharedBytes)
    return failure(Status::Code::cuda_failure, "a kernel needs more shared memory than the smallest GPU has");
  const int fixed_bytes = facts.static_bytes + 1024;  // CUDA keeps 1 KiB for each block
  const int blocks = (kLeastSharedBytes + 1024) / (fixed_bytes + shared_bytes);
  const int one_too_many = (facts.gpu.shared_bytes_per_block + fixed_bytes) / (blocks + 1);
  shared_bytes = greater(shared_bytes, one_too_many + 128 - fixed_bytes);
  return {};
}

template <auto kKernel>
Status kernel_facts(KernelFacts& facts) {
  SUREKERN_TRY(true_kernel_facts<kKernel>(facts));
  facts = within_test_limits(facts);
  return {};
}

/// For any target but sm_90a a Hopper kernel is empty.
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr bool kBuildsHopper = false;
#else
inline constexpr bool kBuildsHopper = true;
#endif

/// Never launched. Its launch bound tells the host which target the GPU runs.
template <class Caller>
__global__ void __launch_bounds__(kBuildsHopper ? 32 : 1) target_probe_kernel() {}

/// Before a kernel is chosen. `Caller` is a type of the caller's own, so that the probe is built with its
/// kernels in a program whose units have different targets.
template <class Caller>
Status gpu_facts(GpuFacts& gpu) {
  KernelFacts facts;
  SUREKERN_TRY(true_kernel_facts<target_probe_kernel<Caller>>(facts));
  facts.gpu.has_wgmma = facts.max_threads > 1;
  gpu = within_test_limits(facts).gpu;
  return {};
}

struct Grid {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

#if __CUDA_ARCH__ >= 900
inline constexpr bool kOverlapsLaunches = true;
#else
inline constexpr bool kOverlapsLaunches = false;
#endif

/// Read afresh, or what follows from them would be kept in registers throughout.
SUREKERN_DEVICE unsigned fresh_block_number() {
  unsigned number;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(number));
  return number;
}

SUREKERN_DEVICE unsigned fresh_thread_number() {
  unsigned number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  return number;
}

SUREKERN_DEVICE void let_later_kernels_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Brings a kernel's parameters into the constant caches, while it has to wait anyway.
template <class Params>
SUREKERN_DEVICE void touch_parameters(const Params& params) {
  int seen = 0;
#pragma unroll
  for (int word = 0; word < int(sizeof params / sizeof(int)); word += 16)
    seen ^= reinterpret_cast<const int*>(&params)[word];
  asm volatile(
      "{\n.reg .pred never;\nsetp.eq.u32 never, %0, 0x9e3779b9;\n@never nanosleep.u32 0;\n}" ::"r"(seen));
}

/// Every kernel calls this before it writes global memory, or relies on what it reads there. `launch` uses
/// programmatic dependent launch: a kernel starts while the one before it in the stream is finishing.
SUREKERN_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  let_later_kernels_start();
}

/// In place of the wait, for a kernel that shares no written memory with the one before it, which is ours.
/// That one has seen all earlier kernels finish, or this could not have started. One of its blocks must wait
/// before it ends.
SUREKERN_DEVICE void start_beside_previous_kernel() {
  __threadfence();  // no earlier kernel's result is read from a stale line of L1
  let_later_kernels_start();
}

/// The wait, with these addresses computed first: left to itself, ptxas waits and then computes. They are
/// even, so the test always holds.
template <class... Addresses>
SUREKERN_DEVICE void wait_for_earlier_kernels_with(Addresses... addresses) {
  if (~(reinterpret_cast<uintptr_t>(addresses) | ...) != 0) wait_for_earlier_kernels();
}

template <auto kKernel, class... Params>
Status launch(const Grid& grid, Cuda cuda, const Params&... params) {
  if (grid.blocks == 0) return {};
  if (grid.blocks > kMaxGridBlocks) return wrong_value("the arrays need ", grid.blocks, " blocks, too many");
  KernelFacts facts;
  SUREKERN_TRY(true_kernel_facts<kKernel>(facts));
  int shared_bytes = grid.shared_bytes;
  if (acts_as_smallest_gpu.load(std::memory_order_relaxed))
    SUREKERN_TRY(pad_as_on_smallest_gpu(facts, shared_bytes));

  if (const char* symbol = nullptr; logs_plans()) {
    SUREKERN_TRY(
        cuda_status(cudaFuncGetName(&symbol, reinterpret_cast<const void*>(kKernel)), "naming a kernel"));
    log_plan(symbol, grid.blocks, grid.threads.x * grid.threads.y, facts.static_bytes + grid.shared_bytes,
             grid.cluster_blocks);
  }

  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{
      dim3(unsigned(grid.blocks)), grid.threads, size_t(shared_bytes), cuda.stream, attributes, 0};
  if (facts.overlaps_launch) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(grid.cluster_blocks), 1, 1};
  }
  cudaError_t error = cudaLaunchKernelEx(&config, kKernel, params...);
  if (error == cudaErrorInvalidValue) {
    // The limit belongs to the context, which a reset replaces.
    cudaGetLastError();
    error = raise_shared_limit<kKernel>(facts);
    if (error == cudaSuccess) error = cudaLaunchKernelEx(&config, kKernel, params...);
  }
  return cuda_status(error, "launching a kernel");
}

}  // namespace surekern::detail
