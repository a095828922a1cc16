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

void choose_instruction_set() {
  const std::string cap = setting("SUREKERN_CPU");
  if (!cap.empty() && cap != "baseline" && cap != "avx2" && cap != "avx512") {
    throw std::invalid_argument("SUREKERN_CPU is '" + cap + "', but must be baseline, avx2 or avx512");
  }
  auto fill = surekern_fill_baseline;
  chosen.instruction_set = "baseline";
#ifdef __x86_64__
  // Every processor with these two also has F16C.
  if (cap != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    fill = surekern_fill_avx2;
    chosen.instruction_set = "avx2";
    if (cap != "avx2" && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      fill = surekern_fill_avx512;
      chosen.instruction_set = "avx512";
    }
  }
#endif
  fill(chosen.cpu);
}

}  // namespace

void choose_backends() {
  choose_instruction_set();
  compiled::fill_cuda(chosen.cuda);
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
