// Exact sampling from raw logits, without sorting the vocabulary.
//
//   surekern::SampleArgs<float> args;
//   args.logits = {logits, {rows, vocabulary}};
//   args.top_p = 0.9f;
//   args.seed = {seeds, {rows}};
//   args.step = step;
//   args.out = {tokens, {rows}};
//   if (auto status = surekern::sample(args, surekern::Cuda{stream}); !status) puts(status.message());
//
// The filters apply in this order: temperature, top-k, top-p, min-p. Equal logits rank by lower id.
// A row with a NaN, with only -inf or, on a GPU, with a setting out of range gives token -1 and NaN
// probabilities. `Device` is surekern::Cpu or, under nvcc, surekern::Cuda.
#pragma once

#include "surekern/topp/cpu.h"
#include "surekern/topp/process/cpu.h"
#ifdef __CUDACC__
#include "surekern/topp/cuda.cuh"
#include "surekern/topp/process/cuda.cuh"
#endif

namespace surekern {
inline namespace SUREKERN_ISA {

/// Draws one token a row. With one seed a row, it depends only on that row, its settings, seed and step.
template <class T, class Device>
Status sample(const SampleArgs<T>& args, Device device) {
  return detail::topp::for_each_row<detail::topp::Draws>(args, device);
}

/// Writes the distribution that `sample` draws from.
template <class T, class Device>
Status filtered_probs(const FilteredProbsArgs<T>& args, Device device) {
  return detail::topp::for_each_row<detail::topp::Probabilities>(args, device);
}

/// Applies a bias, the penalties and a grammar's bitmask to the logits, in that order.
///
///   surekern::ProcessLogitsArgs<__half> args;
///   args.out = {logits, {rows, vocabulary}};
///   args.logits = {logits, {rows, vocabulary}};
///   args.tokens = {histories, {rows, longest}};
///   args.token_lens = {lengths, {rows}};
///   args.repetition_penalty = 1.1f;
template <class T, class Device>
Status process_logits(const ProcessLogitsArgs<T>& args, Device device) {
  return detail::topp::process_rows(args, device);
}

/// The `n` highest of each row's log-softmax, in the ranking of `sample`.
template <class T, class Device>
Status top_logprobs(const TopLogprobsArgs<T>& args, Device device) {
  return detail::topp::for_each_row<detail::topp::TopLogprobs>(args, device);
}

/// The log-softmax of one given token a row, and its place in the ranking.
template <class T, class Device>
Status token_logprobs(const TokenLogprobsArgs<T>& args, Device device) {
  return detail::topp::for_each_row<detail::topp::TokenLogprobs>(args, device);
}

/// Speculative sampling: accepts a prefix of each sequence's drafts and draws one more token, so that each
/// has the distribution that `sample` gives it. Position i uses `step + i`.
template <class T, class Device>
Status verify_draft(const VerifyDraftArgs<T>& args, Device device) {
  return detail::topp::for_each_row<detail::topp::Verification>(args, device);
}

/// Starts requests in some slots of a sampler's state, and leaves the others running. On a GPU it is ordered
/// on the stream like any other call.
///
///   surekern::SetupArgs setup;
///   setup.state = surekern::SamplerState::in(zeroed_memory, 256);
///   setup.slots = {slots, {3}};
///   setup.top_p = {top_ps, {3}};
///   setup.seed = {seeds, {3}};
template <class Device>
Status setup_slots(const SetupArgs& args, Device device) {
  // The settings are on the host, whatever the device.
  return detail::if_accepted(args, detail::topp::kSetupSlots, Cpu{},
                             [&] { return detail::topp::store_setups(args, device); });
}

/// Draws each row with its slot's settings, then advances the slot's step and top_p, all in one launch. A row
/// without a token leaves its slot as it was.
template <class T, class Device>
Status sample_slots(const SampleSlotsArgs<T>& args, Device device) {
  return detail::topp::for_each_row<detail::topp::Draws>(args, device);
}

}  // namespace SUREKERN_ISA
}  // namespace surekern
