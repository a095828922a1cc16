// The two integers that sampling works with: a token's depth in the ranking, and its weight.
//
// Depth orders tokens by falling logit, then by rising id. Every filter keeps a prefix of that order, so a
// set of kept tokens is one number: the `cut` that their depths are under.
// A weight is exp((logit - highest) / temperature) in fixed point. Sums of weights are exact, so they do not
// depend on how a row is shared among threads.
#pragma once

#include <math.h>

#include "surekern/topp/problem.h"

namespace surekern::detail::topp {

using Depth = uint64_t;
using Mass = uint64_t;

inline constexpr Depth kKeepAll = ~Depth{0};

/// Rises with the logit. Both zeros have key 0.
SUREKERN_HOST_DEVICE int32_t key_of(float logit) {
  const int32_t bits = bit_cast<int32_t>(logit);
  return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

SUREKERN_HOST_DEVICE int32_t id_at(Depth depth) { return int32_t(uint32_t(depth)); }

struct Ranking {
  float highest;
  int32_t highest_key;
  /// Applies to half the distance from the highest logit: the whole distance can overflow.
  float exponent_scale;
  /// The highest token's weight: 2^40, or less if the vocabulary's sum would not fit in 63 bits.
  float unit;
  int id_bits;

  Ranking() = default;

  SUREKERN_HOST_DEVICE Ranking(float highest_logit, float temperature, int vocabulary_bits)
      : highest(highest_logit),
        highest_key(key_of(highest_logit)),
        exponent_scale(exponent_scale_for(temperature)),
        unit(float(uint64_t{1} << lesser(40, 63 - vocabulary_bits))),
        id_bits(vocabulary_bits) {}

  static SUREKERN_HOST_DEVICE float exponent_scale_for(float temperature) {
    const float scale = lesser(2 * kLog2E / fabsf(temperature), 0x1.fffffep127f);
    // Where subnormals are flushed, a huge temperature gives 0, and -inf times 0 would gain a weight.
    return scale == 0 ? 0x1p-126f : scale;
  }

  SUREKERN_HOST_DEVICE uint32_t keys_below_highest(float logit) const {
    return uint32_t(highest_key) - uint32_t(key_of(logit));
  }

  SUREKERN_HOST_DEVICE Depth depth(float logit, int32_t id) const {
    return Depth{keys_below_highest(logit)} << 32 | uint32_t(id);
  }

  /// Keeps every token whose logit is at least this one.
  SUREKERN_HOST_DEVICE Depth cut_below(float logit) const {
    return (Depth{keys_below_highest(logit)} + 1) << 32;
  }

  /// Keeps the tokens down to 2^-12 of the highest's probability, where most nuclei of real models end.
  SUREKERN_HOST_DEVICE Depth likely_cut() const {
    const float lowest = highest - 24 / exponent_scale;
    return cut_below(lowest == lowest ? lowest : highest);
  }

  /// No token under `cut` has a lower logit: a cheap test that lets most of a row be skipped.
  SUREKERN_HOST_DEVICE float lowest_logit(Depth cut) const {
    const int64_t key = greater<int64_t>(highest_key - int64_t(cut >> 32), -0x7f800000);
    return bit_cast<float>(key < 0 ? uint32_t(-key) | 0x80000000 : uint32_t(key));
  }

  /// Of a token with this logit, among tokens of this total `mass`, which include the highest.
  SUREKERN_HOST_DEVICE float log_probability(float logit, Mass mass) const {
    const float half_distance = logit == highest ? 0 : 0.5f * logit - 0.5f * highest;
    // The highest token's weight is taken out first, or a nearly certain token would round to 0.
    const float others = float(int64_t(mass - Mass(unit))) / unit;
    return half_distance * (exponent_scale * kLn2) - log1pf(others);
  }
};

/// Leaves weights as they are, where a pass could take a draft's from them.
struct NoDiscount {};

/// Takes from each token's weight what a draft's distribution gives it, down to 0.
template <class T>
struct DraftDiscount {
  const T* probs;
  int64_t stride;
  float mass;  ///< Of all the weights, in the unit of the highest token's.
};

/// Selection narrows a range of depths by this many bits a pass.
inline constexpr int kBinBits = 9;
inline constexpr int kBins = 1 << kBinBits;

/// Depths from `first` to `last`, in bins of 2^shift, measured by count or by mass.
struct BinQuery {
  Depth first, last;
  int shift;
  bool by_mass;
  /// The answer is the first bin at whose end the running measure reaches this.
  uint64_t target;
};

/// With a count of 0 if the target is not reached.
struct Bin {
  uint32_t index;
  uint32_t count;
  uint64_t measure_before;
};

}  // namespace surekern::detail::topp
