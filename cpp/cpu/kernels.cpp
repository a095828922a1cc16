// Compiled once for each instruction set, which SUREKERN_FILL names.
#include "kernels.h"

#include "surekern/conv1d.cuh"
#include "surekern/fmha.cuh"
#include "surekern/norm.cuh"
#include "surekern/topp.cuh"

void SUREKERN_FILL(surekern::compiled::Kernels<surekern::Cpu>& kernels) {
  using namespace surekern;
  kernels = {rms_norm,
             layer_norm,
             add_rms_norm,
             add_layer_norm,
             gated_rms_norm,
             causal_conv1d,
             causal_conv1d_update,
             sample,
             filtered_probs,
             setup_slots,
             sample_slots,
             attention,
             varlen_attention,
             paged_attention,
             append_kv,
             merge_attention,
             rms_norm_backward,
             layer_norm_backward,
             add_rms_norm_backward,
             add_layer_norm_backward,
             gated_rms_norm_backward,
             causal_conv1d_backward,
             attention_backward,
             varlen_attention_backward,
             merge_attention_backward};
}
