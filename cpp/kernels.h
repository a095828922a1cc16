// The entry points of the headers as a table, which the module fills for each device.
#pragma once

#include "surekern/activation/args.h"
#include "surekern/conv1d/backward/args.h"
#include "surekern/fmha/append/args.h"
#include "surekern/fmha/backward/args.h"
#include "surekern/fmha/merge/args.h"
#include "surekern/norm/backward/args.h"
#include "surekern/rope/backward/args.h"
#include "surekern/scan/backward/args.h"
#include "surekern/topp/logprobs/args.h"
#include "surekern/topp/process/args.h"
#include "surekern/topp/sampler.h"
#include "surekern/topp/verify/args.h"

namespace surekern::compiled {

/// Null in a build without its family.
template <class Args>
struct Entry {
  Status (*cpu)(const Args&, Cpu) = nullptr;
  Status (*cuda)(const Args&, Cuda) = nullptr;

  auto& on(Cpu) { return cpu; }
  auto& on(Cuda) { return cuda; }
};

struct Kernels {
  Entry<NormArgs<>> rms_norm, layer_norm, add_rms_norm, add_layer_norm, gated_rms_norm;
  Entry<Conv1dArgs<>> causal_conv1d;
  Entry<Conv1dUpdateArgs<>> causal_conv1d_update;
  Entry<SampleArgs<>> sample;
  Entry<FilteredProbsArgs<>> filtered_probs;
  Entry<SetupArgs> setup_slots;
  Entry<SampleSlotsArgs<>> sample_slots;
  Entry<ProcessLogitsArgs<>> process_logits;
  Entry<TopLogprobsArgs<>> top_logprobs;
  Entry<TokenLogprobsArgs<>> token_logprobs;
  Entry<VerifyDraftArgs<>> verify_draft;
  Entry<AttentionArgs<>> attention, varlen_attention, paged_attention;
  Entry<AppendKvArgs<>> append_kv;
  Entry<MergeAttentionArgs<>> merge_attention;
  Entry<SelectiveScanArgs<>> selective_scan;
  Entry<SelectiveUpdateArgs<>> selective_state_update;
  Entry<DeltaRuleArgs<>> gated_delta_rule;
  Entry<DeltaUpdateArgs<>> gated_delta_update;
  Entry<RopeArgs<>> rope;
  Entry<GatedActivationArgs<>> gated_activation;

  Entry<NormBackwardArgs<>> rms_norm_backward, layer_norm_backward, add_rms_norm_backward,
      add_layer_norm_backward, gated_rms_norm_backward;
  Entry<Conv1dBackwardArgs<>> causal_conv1d_backward;
  Entry<AttentionBackwardArgs<>> attention_backward, varlen_attention_backward;
  Entry<MergeAttentionBackwardArgs<>> merge_attention_backward;
  Entry<SelectiveScanBackwardArgs<>> selective_scan_backward;
  Entry<DeltaRuleBackwardArgs<>> gated_delta_rule_backward;
  Entry<RopeBackwardArgs<>> rope_backward;
  Entry<GatedActivationBackwardArgs<>> gated_activation_backward;
};

// Defined in families/. Each is a unit of its own for each device, so that they build in parallel.
template <class Device>
void fill_norm(Kernels& kernels);
template <class Device>
void fill_conv1d(Kernels& kernels);
template <class Device>
void fill_topp(Kernels& kernels);
template <class Device>
void fill_fmha(Kernels& kernels);
template <class Device>
void fill_scan(Kernels& kernels);
template <class Device>
void fill_rope(Kernels& kernels);
template <class Device>
void fill_activation(Kernels& kernels);

}  // namespace surekern::compiled

// Each instruction set is a shared library that exports this one symbol. In one binary, the linker would
// merge their copies of inline functions, and baseline code could end up calling an AVX-512 one.
extern "C" {
void surekern_fill_cuda(surekern::compiled::Kernels&);
[[gnu::visibility("default")]] void surekern_fill_baseline(surekern::compiled::Kernels&);
[[gnu::visibility("default")]] void surekern_fill_avx2(surekern::compiled::Kernels&);
[[gnu::visibility("default")]] void surekern_fill_avx512(surekern::compiled::Kernels&);
[[gnu::visibility("default")]] void surekern_fill_neon(surekern::compiled::Kernels&);
}
