// Each list of fields has every member of its `Args` once, under a name of its own, and says rightly which
// are written.
#include <algorithm>
#include <cstring>
#include <set>

#include "expect.h"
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

using namespace surekern;
using namespace surekern::detail;

/// A struct whose members' bytes are marked, until each is ticked off.
template <class Struct>
struct Unlisted {
  Struct value;

  Unlisted() {
    std::memset(static_cast<void*>(&value), 0xff, sizeof value);
    __builtin_clear_padding(&value);
  }

  template <class Member>
  void tick_off(const Member& member) {
    std::memset(static_cast<void*>(const_cast<Member*>(&member)), 0, sizeof member);
  }

  bool any_left() const {
    const char* const bytes = reinterpret_cast<const char*>(&value);
    return std::any_of(bytes, bytes + sizeof value, [](char byte) { return byte != 0; });
  }
};

template <class Args, class Function>
static void test_list(Function function) {
  Unlisted<Args> unlisted;
  std::set<std::string> names;
  for_each_field(unlisted.value, function, [&](const Field& field, const auto& member) {
    unlisted.tick_off(member);
    EXPECT(names.insert(field.name).second);
    if constexpr (std::is_base_of_v<Array, std::decay_t<decltype(member)>>) {
      const bool is_writable = std::is_same_v<decltype(member), const AnyOutput&>;
      // A backward pass only reads the forward call's results.
      EXPECT(
          is_writable == (field.access != Field::Access::read) ||
          (is_writable && std::strstr(function.name, "_backward") && std::strncmp(field.name, "grad_", 5)));
    }
  });
  if (unlisted.any_left()) std::printf("%s: a member of its Args is not in for_each_field\n", function.name);
}

static void test_sampler_state() {
  Unlisted<SamplerState> unlisted;
  unlisted.tick_off(unlisted.value.slots);
  topp::for_each_array_of_state(unlisted.value,
                                [&](const char*, const auto& array) { unlisted.tick_off(array); });
  EXPECT(!unlisted.any_left());

  char* const memory = reinterpret_cast<char*>(address(0));
  const SamplerState state = SamplerState::in(memory, 3);
  const void* next = memory;
  topp::for_each_array_of_state(state, [&](const char*, const auto* array) {
    EXPECT(array == next && reinterpret_cast<uintptr_t>(array) % sizeof *array == 0);
    next = array + 3;
  });
  EXPECT(next == memory + SamplerState::bytes(3));
}

static void test_a_field_of_another_function_is_refused() {
  NormArgs<> args;
  args.x = args.gate = {address(0), {4}};
  args.out = {address(1), {4}};
  const auto refusal = [&](norm::Function function) -> std::string {
    return if_accepted(args, function, Cuda{}, [] { return Status{}; }).message();
  };
  EXPECT(refusal(norm::kGatedRmsNorm).empty());
  EXPECT(refusal(norm::kRmsNorm) == "rms_norm: gate is given, but belongs to another function");
  args.gate = {};
  args.group_size = 2;
  EXPECT(refusal(norm::kLayerNorm) == "layer_norm: group_size is given, but belongs to another function");
}

int main() {
  test_list<NormArgs<>>(norm::kRmsNorm);
  test_list<NormBackwardArgs<>>(norm::kRmsNormBackward);
  test_list<Conv1dArgs<>>(conv1d::kCausalConv1d);
  test_list<Conv1dUpdateArgs<>>(conv1d::kCausalConv1dUpdate);
  test_list<Conv1dBackwardArgs<>>(conv1d::kCausalConv1dBackward);
  test_list<SampleArgs<>>(topp::kSample);
  test_list<FilteredProbsArgs<>>(topp::kFilteredProbs);
  test_list<SetupArgs>(topp::kSetupSlots);
  test_list<SampleSlotsArgs<>>(topp::kSampleSlots);
  test_list<ProcessLogitsArgs<>>(topp::kProcessLogits);
  test_list<TopLogprobsArgs<>>(topp::kTopLogprobs);
  test_list<TokenLogprobsArgs<>>(topp::kTokenLogprobs);
  test_list<VerifyDraftArgs<>>(topp::kVerifyDraft);
  test_list<AttentionArgs<>>(fmha::kAttention);
  test_list<AttentionBackwardArgs<>>(fmha::kAttentionBackward);
  test_list<AppendKvArgs<>>(fmha::kAppendKv);
  test_list<MergeAttentionArgs<>>(fmha::kMergeAttention);
  test_list<MergeAttentionBackwardArgs<>>(fmha::kMergeAttentionBackward);
  test_list<SelectiveScanArgs<>>(scan::kSelectiveScan);
  test_list<SelectiveUpdateArgs<>>(scan::kSelectiveStateUpdate);
  test_list<DeltaRuleArgs<>>(scan::kGatedDeltaRule);
  test_list<DeltaUpdateArgs<>>(scan::kGatedDeltaUpdate);
  test_list<SelectiveScanBackwardArgs<>>(scan::kSelectiveScanBackward);
  test_list<DeltaRuleBackwardArgs<>>(scan::kGatedDeltaRuleBackward);
  test_list<RopeArgs<>>(rope::kRope);
  test_list<RopeBackwardArgs<>>(rope::kRopeBackward);
  test_list<GatedActivationArgs<>>(activation::kGatedActivation);
  test_list<GatedActivationBackwardArgs<>>(activation::kGatedActivationBackward);
  test_sampler_state();
  test_a_field_of_another_function_is_refused();
  return failures != 0;
}
