#pragma once

#include "kernels.h"
#include "surekern/topp.cuh"

template <class Device>
void surekern::compiled::fill_topp(Kernels& kernels) {
  kernels.sample.on(Device{}) = sample;
  kernels.filtered_probs.on(Device{}) = filtered_probs;
  kernels.setup_slots.on(Device{}) = setup_slots;
  kernels.sample_slots.on(Device{}) = sample_slots;
  kernels.process_logits.on(Device{}) = process_logits;
  kernels.top_logprobs.on(Device{}) = top_logprobs;
  kernels.token_logprobs.on(Device{}) = token_logprobs;
  kernels.verify_draft.on(Device{}) = verify_draft;
}
