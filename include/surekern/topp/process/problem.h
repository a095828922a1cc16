// What process_logits does to one logit, and the form in which kernels get the call.
#pragma once

#include "surekern/topp/rows.h"

namespace surekern::detail::topp {

SUREKERN_HOST_DEVICE bool is_finite(float value) { return value > -kInfinity && value < kInfinity; }
SUREKERN_HOST_DEVICE bool is_repetition_penalty(float value) { return value > 0 && value < kInfinity; }

/// What a row's history and bias say of one token.
struct Mention {
  static constexpr uint32_t kInPrompt = 1u << 31;

  uint32_t uses;  ///< How often it was generated, and `kInPrompt`.
  float bias;

  /// Changes no bit.
  static SUREKERN_HOST_DEVICE Mention none() { return {0, -0.0f}; }
};

/// One row's settings.
struct Penalties {
  float repetition, presence, frequency;
  int64_t token_len, prompt_len;

  SUREKERN_HOST_DEVICE float applied_to(float logit, Mention mention) const {
    logit += mention.bias;
    if (mention.uses == 0) return logit;
    logit = logit > 0 ? logit / repetition : rounded_product(logit, repetition);
    const uint32_t generated = mention.uses & ~Mention::kInPrompt;
    return generated == 0 ? logit : logit - (rounded_product(frequency, float(generated)) + presence);
  }
};

struct ProcessArrays {
  enum {
    kLogits,
    kOut,
    kTokens,
    kBiasIds,
    kBiasValues,
    kAllowed,
    kLines,
    kRepetition = kLines,
    kPresence,
    kFrequency,
    kTokenLens,
    kPromptLens,
    kArrays
  };
};

struct ProcessProblem : ProcessArrays, RowArrays<ProcessArrays::kArrays, ProcessArrays::kLines> {
  /// The settings that are not arrays.
  Penalties numbers;
  int32_t vocabulary, history, biases;
  /// Of the bitmask, as far as the vocabulary goes. -1 without one.
  int32_t words;

  /// Whether only the logits that are mentioned change.
  bool is_sparse() const { return arrays[kOut].data == arrays[kLogits].data && words < 0; }

  SUREKERN_HOST_DEVICE Penalties penalties(const Offsets& offsets) const {
    return {real(kRepetition, offsets, numbers.repetition), real(kPresence, offsets, numbers.presence),
            real(kFrequency, offsets, numbers.frequency), integer(kTokenLens, offsets, numbers.token_len),
            integer(kPromptLens, offsets, numbers.prompt_len)};
  }

  SUREKERN_HOST_DEVICE bool accepts(const Penalties& row) const {
    return is_repetition_penalty(row.repetition) && is_finite(row.presence) && is_finite(row.frequency) &&
           uint64_t(row.token_len) <= uint64_t(history) && uint64_t(row.prompt_len) <= uint64_t(history);
  }

  /// The bits of ids `32 * word` on.
  SUREKERN_HOST_DEVICE uint32_t allowed_word(const Offsets& offsets, int32_t word) const {
    if (words < 0) return ~0u;
    return word < words ? row<const uint32_t>(kAllowed, offsets)[word * arrays[kAllowed].strides[0]] : 0;
  }
};

}  // namespace surekern::detail::topp
