// Every family as a C++ user calls it: on the CPU under any compiler, and on a stream under nvcc.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <surekern/activation.cuh>
#include <surekern/conv1d.cuh>
#include <surekern/fmha.cuh>
#include <surekern/norm.cuh>
#include <surekern/rope.cuh>
#include <surekern/scan.cuh>
#include <surekern/topp.cuh>

#ifdef __CUDACC__
#include <cuda_fp16.h>
using Half = __half;
static Half narrow(float value) { return __float2half(value); }
static float widen(Half value) { return __half2float(value); }
#else
using Half = surekern::Float16;
static Half narrow(float value) { return surekern::from_float<Half>(value); }
static float widen(Half value) { return surekern::to_float(value); }
#endif

/// Memory that both the host and the device can use, filled with `value(index)`.
template <class T, class Value>
static T* filled(int count, Value value) {
  T* memory = nullptr;
#ifdef __CUDACC__
  if (cudaMallocHost(&memory, count * sizeof(T)) != cudaSuccess) std::exit(2);
#else
  memory = new T[count];
#endif
  for (int i = 0; i < count; ++i) memory[i] = value(i);
  return memory;
}

static void finish(const surekern::Status& status) {
  if (!status) std::printf("%s\n", status.message());
#ifdef __CUDACC__
  if (cudaDeviceSynchronize() != cudaSuccess) std::exit(2);
#endif
}

int main() {
#ifdef __CUDACC__
  surekern::Cuda device;
  if (cudaStreamCreate(&device.stream) != cudaSuccess) return 2;
#else
  const surekern::Cpu device{2};
#endif
  constexpr int kRows = 200, kWidth = 64;
  // Row r holds r + 1 in every column.
  const Half* x = filled<Half>(kRows * kWidth, [](int i) { return narrow(float(i / kWidth + 1)); });
  const Half* zeros = filled<Half>(kRows * kWidth, [](int) { return narrow(0); });
  Half* y = filled<Half>(kRows * kWidth, [](int) { return narrow(-1); });
  const float* twos = filled<float>(kWidth * 4, [](int) { return 2.0f; });
  const auto last = [y] { return widen(y[kRows * kWidth - 1]); };

  surekern::NormArgs<Half> norm;
  norm.x = {x, {kRows, kWidth}};
  norm.weight = {twos, {kWidth}};
  norm.out = {y, {kRows, kWidth}};
  finish(surekern::rms_norm(norm, device));
  std::printf("rms_norm %g\n", last());

  constexpr size_t kScratchBytes = 1 << 20;
  char* scratch = filled<char>(kScratchBytes, [](int) { return 'x'; });
  const auto add_workspace = [&](auto& args) {
    args.workspace = {scratch, std::min(surekern::workspace_bytes(args, device), kScratchBytes)};
  };
  Half* spare = filled<Half>(2 * kRows * kWidth, [](int) { return narrow(-1); });
  float* sums = filled<float>(kWidth * 4, [](int) { return -1.0f; });
  surekern::NormBackwardArgs<Half> norm_backward(norm);
  norm_backward.grad_out = norm.x;
  norm_backward.grad_x = {y, {kRows, kWidth}};
  norm_backward.grad_weight = {sums, {kWidth}};
  add_workspace(norm_backward);
  finish(surekern::rms_norm_backward(norm_backward, device));
  std::printf("rms_norm_backward %.0f\n", sums[0]);
  norm.weight = {twos, {3}};
  finish(surekern::layer_norm(norm, device));

  surekern::Conv1dArgs<Half> conv;
  conv.x = {x, {1, kWidth, kRows}, {0, 1, kWidth}};
  conv.weight = {twos, {kWidth, 4}};
  conv.out = {y, {1, kWidth, kRows}, {0, 1, kWidth}};
  finish(surekern::causal_conv1d(conv, device));
  std::printf("causal_conv1d %g\n", last());

  surekern::Conv1dBackwardArgs<Half> conv_backward(conv);
  conv_backward.grad_out = conv.x;
  conv_backward.grad_x = conv.out;
  add_workspace(conv_backward);
  finish(surekern::causal_conv1d_backward(conv_backward, device));
  std::printf("causal_conv1d_backward %g\n", widen(y[0]));

  // With one key and a beta of 1, each value replaces the one before it.
  surekern::DeltaRuleArgs<Half> delta;
  delta.q = delta.k = {x, {1, kRows, 1, 1}, {0, 0, 0, 0}};
  delta.v = {x, {1, kRows, 1, kWidth}};
  delta.beta = {x, {1, kRows, 1}, {0, 0, 0}};
  delta.scale = 0.5f;
  delta.out = {y, delta.v.shape};
  add_workspace(delta);
  finish(surekern::gated_delta_rule(delta, device));
  std::printf("gated_delta_rule %g\n", last());

  surekern::DeltaRuleBackwardArgs<Half> delta_backward(delta);
  Half* unread = filled<Half>(3 * kRows, [](int) { return narrow(0); });
  delta_backward.grad_out = delta.v;
  delta_backward.grad_v = {spare, delta.v.shape};
  delta_backward.grad_q = {unread, delta.q.shape};
  delta_backward.grad_k = {unread + kRows, delta.k.shape};
  delta_backward.grad_beta = {unread + 2 * kRows, delta.beta.shape};
  add_workspace(delta_backward);
  finish(surekern::gated_delta_rule_backward(delta_backward, device));
  std::printf("gated_delta_rule_backward %g\n", widen(spare[kWidth]));

  constexpr int kVocabulary = 100000;
  int64_t* token = filled<int64_t>(1, [](int) { return -1; });
  surekern::SampleArgs<float> sampling;
  sampling.logits = {filled<float>(kVocabulary, [](int i) { return i == 77777 ? 12.0f : 0.0f; }),
                     {1, kVocabulary}};
  sampling.top_p = {filled<float>(1, [](int) { return 0.5f; }), {1}};
  sampling.top_k = 90000;
  sampling.seed = 7;
  sampling.out = {token, {1}};
  finish(surekern::sample(sampling, device));
  std::printf("sample %d\n", int(*token));

  surekern::SetupArgs setup;
  const int32_t slot = 0;
  setup.state =
      surekern::SamplerState::in(filled<char>(surekern::SamplerState::bytes(4), [](int) { return 0; }), 4);
  setup.slots = {&slot, {1}};
  setup.top_p = setup.top_p_decay = 0.5f;
  setup.seed = 7;
  finish(surekern::setup_slots(setup, device));
  surekern::SampleSlotsArgs<float> slots;
  slots.state = setup.state;
  slots.logits = sampling.logits;
  slots.out = sampling.out;
  *token = -1;
  finish(surekern::sample_slots(slots, device));
  std::printf("sample_slots %d at step %d with top_p %g\n", int(*token), int(*setup.state.step),
              *setup.state.top_p);

  float* logits = filled<float>(kVocabulary + 1, [](int) { return 0.0f; });
  float* logprob = logits + kVocabulary;
  surekern::ProcessLogitsArgs<float> processing;
  processing.logits = sampling.logits;
  processing.tokens = {token, {1}};
  processing.repetition_penalty = 2.0f;
  processing.presence_penalty = 1.0f;
  processing.out = {logits, {1, kVocabulary}};
  finish(surekern::process_logits(processing, device));
  std::printf("process_logits %g\n", logits[77777]);

  int32_t* integers = filled<int32_t>(3, [](int) { return -1; });
  finish(
      surekern::top_logprobs<float>({{logits, {kVocabulary}}, 1, {integers, {1}}, {logprob, {1}}}, device));
  std::printf("top_logprobs %d\n", *integers);
  finish(surekern::token_logprobs<float>({sampling.logits, {token, {1}}, {logprob, {1}}, {integers, {1}}},
                                         device));
  std::printf("token_logprobs %d\n", *integers);

  surekern::VerifyDraftArgs<float> verifying;
  verifying.logits = {logits, {1, 2, kVocabulary}, {0, 0, 1}};
  verifying.draft = {token, {1, 1}};
  verifying.temperature = 0.0f;
  verifying.seed = 7;
  verifying.tokens = {integers, {1, 2}};
  verifying.counts = {integers + 2, {1}};
  finish(surekern::verify_draft(verifying, device));
  std::printf("verify_draft %d\n", integers[2]);

  surekern::RopeArgs<Half> rope;
  rope.q = {x, {kRows, 1, kWidth}};
  rope.cos = {zeros, {kWidth / 2}};
  rope.sin = {twos, {kWidth / 2}};
  rope.q_out = {y, {kRows, 1, kWidth}};
  finish(surekern::rope(rope, device));
  std::printf("rope %g\n", widen(y[0]));

  surekern::GatedActivationArgs<Half> gated;
  gated.gate = {x, {kRows, kWidth}};
  gated.up = {x + 19 * kWidth, {kRows, kWidth}, {0, 1}};
  gated.out = {y, {kRows, kWidth}};
  finish(surekern::gated_activation(gated, device));
  std::printf("gated_activation %g\n", last());

  surekern::AttentionArgs<Half> attention;
  attention.q = {zeros, {1, kRows, 1, kWidth}};
  attention.k = attention.v = {x, {1, kRows, 1, kWidth}};
  attention.causal = true;
  attention.out = {y, {1, kRows, 1, kWidth}};
  add_workspace(attention);
  finish(surekern::attention(attention, device));
  std::printf("attention %g\n", last());

  surekern::AttentionArgs<Half> packed;
  packed.q = {zeros, {kRows, 1, kWidth}};
  packed.k = packed.v = {x, {kRows, 1, kWidth}};
  packed.cu_seqlens_q = {filled<int32_t>(3, [](int i) { return i * kRows / 2; }), {3}};
  packed.window = {3, 0};
  packed.out = {y, {kRows, 1, kWidth}};
  float* lse = filled<float>(kRows, [](int) { return 0.0f; });
  packed.lse = {lse, {kRows, 1}};
  add_workspace(packed);
  finish(surekern::varlen_attention(packed, device));
  std::printf("varlen_attention %g\n", last());

  surekern::AttentionBackwardArgs<Half> backward(packed);
  backward.grad_out = packed.v;
  backward.grad_q = {filled<Half>(kRows * kWidth, [](int) { return narrow(-1); }), {kRows, 1, kWidth}};
  backward.grad_k = {spare, {kRows, 1, kWidth}};
  backward.grad_v = {spare + kRows * kWidth, {kRows, 1, kWidth}};
  add_workspace(backward);
  finish(surekern::varlen_attention_backward(backward, device));
  std::printf("varlen_attention_backward %g\n", widen(spare[2 * kRows * kWidth - 1]));

  surekern::MergeAttentionArgs<Half> merge;
  merge.out_a = merge.out = packed.out;
  merge.out_b = packed.q;
  merge.lse_a = merge.lse_b = packed.lse;
  merge.lse = {filled<float>(kRows, [](int) { return 0.0f; }), {kRows, 1}};
  finish(surekern::merge_attention(merge, device));
  std::printf("merge_attention %g\n", last());
}
