// The filters and the draw, written once for both devices over a few passes of a row.
//
// A `Row` provides:
//   Mass weigh(Depth cut)                  the total weight under the cut
//   Depth pick(Mass position)              the token at that position of the last weighing, in a fixed order
//                                          Both may be given a `DraftDiscount`.
//   Depth top_token()
//   Depth cut_by_count(uint32_t count)     the cut that keeps that many tokens
//   Depth cut_by_mass(Mass, Depth limit)   the first that keeps that much, or else `limit`
//   ranking, vocabulary
// On a GPU, all threads of a row make each call together and get the same answer.
#pragma once

#include <math.h>

#include "surekern/core/philox.h"
#include "surekern/topp/ranking.h"

namespace surekern::detail::topp {

/// Radix selection, for a row with `Bin find_bin(BinQuery)`: the cut that keeps the shortest prefix whose
/// count, or mass, reaches `target`, or else `limit`. It looks under `guess` first, which lets passes skip
/// most of a row. At most nine passes.
SUREKERN_EITHER_SIDE
template <class Row>
SUREKERN_HOST_DEVICE Depth select_prefix(Row& row, bool by_mass, uint64_t target, Depth guess, Depth limit) {
  Depth first = 0;
  for (int bits = 64;;) {
    const int shift = greater(bits - kBinBits, bits > 32 ? 32 : 0);
    const Depth last = lesser(first + (kKeepAll >> (64 - bits)), guess - 1);
    const Bin bin = row.find_bin({first, last, shift, by_mass, target});
    if (bin.count == 0) {  // only a first pass can fall short
      if (guess == limit) return limit;
      guess = limit;
      continue;
    }
    first += Depth{bin.index} << shift;
    target -= bin.measure_before;
    if (shift == 0 || bin.count == (by_mass ? 1 : target)) return lesser(first + (Depth{1} << shift), guess);
    // With the logit settled, what remains are ties, which differ only in the bits that ids use.
    bits = shift == 32 ? row.ranking.id_bits : shift;
  }
}

SUREKERN_HOST_DEVICE bool is_greedy(const RowSettings& settings) {
  return settings.temperature == 0 || settings.top_p == 0 || settings.top_k == 1;
}

SUREKERN_HOST_DEVICE bool has_top_k(const RowSettings& settings, int32_t vocabulary) {
  return settings.top_k > 0 && settings.top_k < vocabulary;
}

SUREKERN_HOST_DEVICE Depth min_p_cut(const Ranking& ranking, const RowSettings& settings) {
  if (settings.min_p == 0) return kKeepAll;
  // In double, so that the cut falls between the very floats that the exact threshold lies between.
  const double threshold = ranking.highest + double(settings.temperature) * log(double(settings.min_p));
  const float nearest = float(greater(threshold, -0x1.fffffep127));
  return ranking.cut_below(nearest) - (nearest < threshold ? Depth{1} << 32 : 0);
}

/// A token is in the nucleus if the mass that ranks above it is less than this.
SUREKERN_HOST_DEVICE Mass nucleus_of(Mass total, float top_p) {
  return top_p == 1 ? ~Mass{0} : greater(Mass(ceil(double(total) * top_p)), Mass{1});
}

SUREKERN_HOST_DEVICE Mass draw_position(const RowSettings& settings, uint64_t round, Mass mass) {
  return uniform_below(philox(settings.seed, settings.step, settings.stream | round << 56), mass);
}

struct Outcome {
  Depth token;
  /// What all the filters together keep.
  Depth cut;
  Mass mass;
};

/// Finds the token if it `draws`, and the cut and its mass if it `needs_kept`.
///
/// A draw does not need the nucleus's edge. One weighing tells whether a drawn candidate is inside. If it is
/// not, the whole nucleus ranks above it, and that same weighing serves the next draw. Each round is exact,
/// given that it accepts; after a few, selection finds the edge, which bounds the time.
SUREKERN_EITHER_SIDE
template <class Row>
SUREKERN_HOST_DEVICE Outcome apply_filters(Row& row, const RowSettings& settings, bool draws,
                                           bool needs_kept) {
  if (is_greedy(settings)) {
    const Depth token = row.top_token();
    return {token, token + 1, Mass(row.ranking.unit)};
  }
  const Depth top_k_cut =
      has_top_k(settings, row.vocabulary) ? row.cut_by_count(uint32_t(settings.top_k)) : kKeepAll;
  const Depth limit = lesser(top_k_cut, min_p_cut(row.ranking, settings));

  // One loop, so that a GPU has one copy of each pass. It weighs what `stage` names.
  enum {
    kBeforeTopP,
    kCandidates,
    kAboveToken,
    kKept
  } stage = settings.top_p == 1 ? kCandidates : kBeforeTopP;
  constexpr uint64_t kRounds = 6;
  Mass nucleus = ~Mass{0};
  Depth cut = stage == kCandidates ? limit : top_k_cut, token = 0;
  for (uint64_t round = 0;;) {
    const Mass mass = row.weigh(cut);
    if (stage == kBeforeTopP) {
      nucleus = nucleus_of(mass, settings.top_p);
      stage = kCandidates;
      if (cut != limit) {
        cut = limit;
        continue;
      }
    }
    if (stage == kCandidates && mass <= nucleus) stage = kKept;
    if (stage == kAboveToken && mass < nucleus) draws = false;

    if (draws && (stage == kKept || round < kRounds)) {
      token = row.pick(draw_position(settings, round++, mass));
      if (stage != kKept) {
        stage = kAboveToken;
        cut = token;
        continue;
      }
    }
    if (stage == kKept || !(draws || needs_kept)) return {token, cut, mass};
    stage = kKept;
    cut = row.cut_by_mass(nucleus, limit);
  }
}

/// The token's id and, if it is wanted, its log-probability. It may change the row's ranking.
SUREKERN_EITHER_SIDE
template <class Row>
SUREKERN_HOST_DEVICE Draw finish_draw(Row& row, const SamplingProblem& problem, const RowSettings& settings,
                                      Outcome outcome) {
  if (!problem.arrays[SamplingProblem::kLogprobs]) return {id_at(outcome.token), 0};
  Ranking& ranking = row.ranking;
  if (problem.logprobs == Logprobs::raw) {
    // A GPU row knows its whole mass only at the temperature that it was read with.
    ranking = Ranking(ranking.highest, 1, ranking.id_bits);
    outcome.mass = row.weigh(settings.temperature == 1 ? kKeepAll : kKeepAll - 1);
  }
  return {id_at(outcome.token), ranking.log_probability(ranking.lowest_logit(outcome.token), outcome.mass)};
}

}  // namespace surekern::detail::topp
