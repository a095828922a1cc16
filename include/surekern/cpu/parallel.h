// The parallel loop, and scratch memory for it.
#pragma once

#include <cfenv>
#include <cstdlib>

#include "surekern/core/device.h"
#include "surekern/core/status.h"
#include "surekern/cpu/vector.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace surekern::detail {
inline namespace SUREKERN_ISA {

/// Uninitialised floats, aligned to a cache line.
class FloatBuffer {
 public:
  FloatBuffer() = default;
  FloatBuffer(const FloatBuffer&) = delete;
  FloatBuffer& operator=(const FloatBuffer&) = delete;
  ~FloatBuffer() { std::free(data_); }

  Status allocate(int64_t count) {
    if (count == 0) return {};
    const size_t bytes = round_up<size_t>(size_t(count) * sizeof(float), 64);
    data_ = static_cast<float*>(std::aligned_alloc(64, bytes));
    if (data_) return {};
    return failure(Status::Code::out_of_memory, "cannot allocate ", bytes, " bytes of scratch memory");
  }

  float* data() const { return data_; }

 private:
  float* data_ = nullptr;
};

/// IEEE arithmetic for its lifetime. A thread may come set to flush subnormals, as XLA's do, and a result
/// would then depend on the thread that computed it.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#ifdef __x86_64__  // <cfenv> would also save the x87 state, which takes as long as a small call.
  DefaultFloatMode() { __builtin_ia32_ldmxcsr(0x1f80); }
  ~DefaultFloatMode() { __builtin_ia32_ldmxcsr(callers_); }

 private:
  unsigned callers_ = __builtin_ia32_stmxcsr();
#elif defined(__aarch64__)  // <cfenv> would leave the other format of float16, and the default NaN, on.
  DefaultFloatMode() {
    asm volatile("mrs %0, fpcr" : "=r"(callers_));
    switch_to(0);
  }
  ~DefaultFloatMode() { switch_to(callers_); }

 private:
  /// Writing the register may drain the pipeline, and most threads have the default already.
  void switch_to(uint64_t mode) const {
    if (callers_ != 0) asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  }

  uint64_t callers_;
#else
  DefaultFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
#endif
};

struct Tasks {
  int64_t count;
  /// Roughly the elements that one task streams through.
  int64_t cost;
  /// Floats of scratch that each thread needs.
  int64_t scratch = 0;
};

/// Waking a thread takes about as long as streaming this many elements.
inline constexpr double kCostPerThread = 32768;

inline int most_threads([[maybe_unused]] Cpu cpu) {
#ifdef _OPENMP
  return cpu.threads > 0 ? cpu.threads : omp_get_max_threads();
#else
  return 1;
#endif
}

/// Calls `body(task, scratch)` once for each task. Which thread takes a task must not affect its result.
template <class Body>
Status parallel_for(Cpu cpu, Tasks tasks, Body body) {
  const double useful =
      lesser(double(tasks.count), double(tasks.count) * double(tasks.cost) / kCostPerThread);
  const int threads = int(greater(1.0, lesser<double>(useful, most_threads(cpu))));
  const int64_t scratch_stride = round_up<int64_t>(tasks.scratch, 16);
  FloatBuffer scratch;
  SUREKERN_TRY(scratch.allocate(scratch_stride * threads));

  // One copy of the body serves both cases, so the thread count cannot change how it was compiled.
  const auto run = [&](int64_t first, int64_t end, int thread) __attribute__((noinline)) {
    const DefaultFloatMode mode;
    for (int64_t task = first; task < end; ++task) body(task, scratch.data() + thread * scratch_stride);
  };
  if (threads == 1) {
    run(0, tasks.count, 0);
    return {};
  }
#ifdef _OPENMP
  // Several runs a thread even out tasks of unequal cost; each is still long enough to prefetch well.
  const int64_t run_length = ceil_div<int64_t>(tasks.count, 8 * threads);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t first = 0; first < tasks.count; first += run_length) {
    run(first, lesser(first + run_length, tasks.count), omp_get_thread_num());
  }
#endif
  return {};
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
