#pragma once

#include "kernels.h"
#include "surekern/fmha.cuh"

template <class Device>
void surekern::compiled::fill_fmha(Kernels<Device>& kernels) {
  kernels.attention = attention;
  kernels.varlen_attention = varlen_attention;
  kernels.paged_attention = paged_attention;
  kernels.append_kv = append_kv;
  kernels.merge_attention = merge_attention;
  kernels.attention_backward = attention_backward;
  kernels.varlen_attention_backward = varlen_attention_backward;
  kernels.merge_attention_backward = merge_attention_backward;
}
