#include "backends.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cuda/runtime.h"

namespace surekern::binding {
namespace {

Backends chosen;
std::atomic<int> threads_allowed{1};
std::atomic<AttentionKernel> attention_kernel_allowed{AttentionKernel::any};

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

/// The widest that was built, that the processor has, and that SUREKERN_CPU allows.
void choose_instruction_set() {
  const std::string cap = setting("SUREKERN_CPU");
#ifdef __aarch64__
  const bool is_known = cap == "neon";
  const char* const known = "baseline or neon";
#else
  const bool is_known = cap == "avx2" || cap == "avx512";
  const char* const known = "baseline, avx2 or avx512";
#endif
  if (!cap.empty() && cap != "baseline" && !is_known)
    throw std::invalid_argument("SUREKERN_CPU is '" + cap + "', but must be " + known);
  const auto consider = [](const char* name, void (*fill)(compiled::Kernels&), bool is_usable) {
    if (!is_usable || chosen.instruction_set) return;
    chosen.instruction_set = name;
    fill(chosen.kernels);
  };
#ifdef SUREKERN_BUILDS_avx512
  consider("avx512", surekern_fill_avx512,
           (cap.empty() || cap == "avx512") && __builtin_cpu_supports("avx512f") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl"));
#endif
#ifdef SUREKERN_BUILDS_avx2
  // Every processor with these two also has F16C.
  consider("avx2", surekern_fill_avx2,
           cap != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
#endif
#ifdef SUREKERN_BUILDS_neon
  consider("neon", surekern_fill_neon, cap != "baseline");
#endif
#ifdef SUREKERN_BUILDS_baseline
  consider("baseline", surekern_fill_baseline, true);
#endif
  if (chosen.instruction_set) return;
  throw std::runtime_error(
      "this build of surekern has no instruction set that the processor has and SUREKERN_CPU allows; "
      "install it again with SUREKERN_INSTRUCTION_SETS=all");
}

}  // namespace

void choose_backends() {
  choose_instruction_set();
  surekern_fill_cuda(chosen.kernels);
  const std::string check = setting("SUREKERN_CHECK");
  chosen.checks_gpu_values = !check.empty() && check != "0";
  set_attention_kernel(setting("SUREKERN_ATTENTION"));
  compiled::act_as_smallest_gpu(setting("_SUREKERN_SMALLEST_GPU") == "1");
  set_thread_count(omp_get_max_threads());
  // A forked child would wait forever for the parent's pool of threads, so the pool ends before a fork.
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
}

const Backends& backends() { return chosen; }

int thread_count() { return threads_allowed.load(std::memory_order_relaxed); }
void set_thread_count(int threads) { threads_allowed.store(threads, std::memory_order_relaxed); }

AttentionKernel attention_kernel() { return attention_kernel_allowed.load(std::memory_order_relaxed); }

void set_attention_kernel(const std::string& name) {
  if (!name.empty() && name != "portable" && name != "general") {
    throw std::invalid_argument("SUREKERN_ATTENTION is '" + name + "', but must be portable or general");
  }
  attention_kernel_allowed = name.empty()         ? AttentionKernel::any
                             : name == "portable" ? AttentionKernel::portable
                                                  : AttentionKernel::general;
}

}  // namespace surekern::binding
