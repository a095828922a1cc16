// Every function that Python can call, and the steps of a call.
#include "reader.h"

namespace surekern::binding {
namespace {

using compiled::Entry;

template <class Args>
void provide_workspace(Call& call, const Args& args, const Workspace& member) {
  const_cast<Workspace&>(member) =
      call.workspace(call.on_cpu() ? workspace_bytes(args, Cpu{}) : workspace_bytes(args, Cuda{}));
}
template <class Args, class Member>
void provide_workspace(Call&, const Args&, const Member&) {}

/// The entry point checks all this again, but cannot see lists on the host, and does not run without data.
template <class Args, class Function>
void check_early(const Call& call, const Args& args, Function function) {
  call.require(check_without_data(args, function, detail::Operands(args, function), call.on_cpu()));
  call.require(
      check_values(args, function, [&](const detail::Array& array) { return call.mirror_of(array); }));
}

template <class Args, class Function>
size_t run(const Entry<Args>& entry, Function function, Call& call, const nb::handle* values) {
  Args args;
  Reader(call, args, function, values);
  if (call.is_dry() || call.has_mirrors()) check_early(call, args, function);
  for_each_field(args, function,
                 [&](const Field&, const auto& member) { provide_workspace(call, args, member); });
  return call.run(entry, args);
}

size_t run(const Entry<SampleSlotsArgs<>>& entry, detail::topp::Function function, Call& call,
           const nb::handle* values) {
  SampleSlotsArgs<> args;
  SamplerMemory& memory = Reader(call, args, function, values).sampler();
  // A call without data knows only the kind of device.
  if (call.is_dry() ? call.on_cpu() != (memory.device() == kCpu) : call.device() != memory.device()) {
    call.require(detail::wrong_value("logits is on ", device_name(call.device()), ", but the sampler is on ",
                                     device_name(memory.device())));
  }
  const bool is_eager_on_gpu = !call.on_cpu() && !call.is_dry() && !call.is_capturing();
  call.require(check_shapes(args, function));
  // Lists are checked here. A GPU finds other bad slots itself, and a graph may be captured before its setup.
  const bool checks_slots = args.slots || call.on_cpu() || backends().checks_gpu_values;
  if (checks_slots && (is_eager_on_gpu || call.is_dry()))
    call.require(detail::topp::check_drawing_slots(args, call.mirror_of(args.slots), memory.is_set()));
  if (is_eager_on_gpu) call.require(memory.before_draws(call.cuda()));
  call.run(entry, args);
  if (is_eager_on_gpu) call.require(memory.after_draws(call.cuda()));
  return 0;
}

/// All its arrays are on the host.
size_t run(const Entry<SetupArgs>& entry, detail::topp::Function function, Call& call,
           const nb::handle* values) {
  Call host(function.name, nb::none(), nb::none());
  SetupArgs args;
  SamplerMemory& memory = Reader(host, args, function, values).sampler();
  call.run_on("the sampler", memory.device());
  if (call.is_capturing())
    call.require(detail::wrong_value("a CUDA graph would freeze these settings; call it between replays"));
  call.require(memory.before_setup(call.cuda()));
  call.run(entry, args);
  call.require(memory.after_setup(args, call.cuda()));
  return 0;
}

template <class Function, class Args>
Signature signature(Function function, const Entry<Args>& entry) {
  Signature made{function.name, {}, [&entry, function](auto stream, auto allocate, const nb::handle* values) {
                   Call call(function.name, stream, allocate);
                   return run(entry, function, call, values);
                 }};
  for_each_field(Args(), function, [&](const Field& field, const auto& member) {
    const char* const kind = kind_of<std::decay_t<decltype(member)>>(field);
    if (kind && field.use == Field::Use::taken) made.fields.emplace_back(field.name, kind);
  });
  return made;
}

}  // namespace

const Signature* find_signature(const std::string& name) {
  using namespace detail;
  const compiled::Kernels& kernels = backends().kernels;
  static const std::vector<Signature> all = {
      signature(norm::kRmsNorm, kernels.rms_norm),
      signature(norm::kLayerNorm, kernels.layer_norm),
      signature(norm::kAddRmsNorm, kernels.add_rms_norm),
      signature(norm::kAddLayerNorm, kernels.add_layer_norm),
      signature(norm::kGatedRmsNorm, kernels.gated_rms_norm),
      signature(norm::kRmsNormBackward, kernels.rms_norm_backward),
      signature(norm::kLayerNormBackward, kernels.layer_norm_backward),
      signature(norm::kAddRmsNormBackward, kernels.add_rms_norm_backward),
      signature(norm::kAddLayerNormBackward, kernels.add_layer_norm_backward),
      signature(norm::kGatedRmsNormBackward, kernels.gated_rms_norm_backward),
      signature(conv1d::kCausalConv1d, kernels.causal_conv1d),
      signature(conv1d::kCausalConv1dUpdate, kernels.causal_conv1d_update),
      signature(conv1d::kCausalConv1dBackward, kernels.causal_conv1d_backward),
      signature(topp::kSample, kernels.sample),
      signature(topp::kFilteredProbs, kernels.filtered_probs),
      signature(topp::kSetupSlots, kernels.setup_slots),
      signature(topp::kSampleSlots, kernels.sample_slots),
      signature(topp::kProcessLogits, kernels.process_logits),
      signature(topp::kTopLogprobs, kernels.top_logprobs),
      signature(topp::kTokenLogprobs, kernels.token_logprobs),
      signature(topp::kVerifyDraft, kernels.verify_draft),
      signature(fmha::kAttention, kernels.attention),
      signature(fmha::kVarlenAttention, kernels.varlen_attention),
      signature(fmha::kPagedAttention, kernels.paged_attention),
      signature(fmha::kAppendKv, kernels.append_kv),
      signature(fmha::kMergeAttention, kernels.merge_attention),
      signature(fmha::kAttentionBackward, kernels.attention_backward),
      signature(fmha::kVarlenAttentionBackward, kernels.varlen_attention_backward),
      signature(fmha::kMergeAttentionBackward, kernels.merge_attention_backward),
      signature(scan::kSelectiveScan, kernels.selective_scan),
      signature(scan::kSelectiveStateUpdate, kernels.selective_state_update),
      signature(scan::kGatedDeltaRule, kernels.gated_delta_rule),
      signature(scan::kGatedDeltaUpdate, kernels.gated_delta_update),
      signature(scan::kSelectiveScanBackward, kernels.selective_scan_backward),
      signature(scan::kGatedDeltaRuleBackward, kernels.gated_delta_rule_backward),
      signature(detail::rope::kRope, kernels.rope),
      signature(detail::rope::kRopeBackward, kernels.rope_backward),
      signature(activation::kGatedActivation, kernels.gated_activation),
      signature(activation::kGatedActivationBackward, kernels.gated_activation_backward),
  };
  for (const Signature& each : all) {
    if (each.name == name) return &each;
  }
  return nullptr;
}

}  // namespace surekern::binding
