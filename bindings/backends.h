// The kernels and settings that the module chooses when it is imported.
#pragma once

#include "kernels.h"

namespace surekern::binding {

struct Backends {
  compiled::Kernels kernels;
  const char* instruction_set;
  /// SUREKERN_CHECK: GPU calls wait, and check the contents of lengths and settings.
  bool checks_gpu_values;
};

/// Once, at import.
void choose_backends();
const Backends& backends();

int thread_count();
void set_thread_count(int threads);

/// At first from SUREKERN_ATTENTION. The tests and the benchmark change it, to reach every kernel.
AttentionKernel attention_kernel();
void set_attention_kernel(const std::string& name);

}  // namespace surekern::binding
