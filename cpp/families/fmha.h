#pragma once

#include "kernels.h"
#include "surekern/fmha.cuh"

template <class Device>
void surekern::compiled::fill_fmha(Kernels& kernels) {
  kernels.attention.on(Device{}) = attention;
  kernels.varlen_attention.on(Device{}) = varlen_attention;
  kernels.paged_attention.on(Device{}) = paged_attention;
  kernels.append_kv.on(Device{}) = append_kv;
  kernels.merge_attention.on(Device{}) = merge_attention;
  kernels.attention_backward.on(Device{}) = attention_backward;
  kernels.varlen_attention_backward.on(Device{}) = varlen_attention_backward;
  kernels.merge_attention_backward.on(Device{}) = merge_attention_backward;
}
