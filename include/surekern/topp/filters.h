// The filters and the draw, written once for both devices over a few passes of a row.
//
// A `Row` provides:
//   Mass weigh(Depth cut)       the total weight under the cut
//   Depth pick(Mass position)   the token at that position of the last weighing, laid out by id
//   Bin find_bin(BinQuery)      one pass of radix selection
//   ranking, vocabulary
// On a GPU, all threads of a row make each call together and get the same answer.
#pragma once

#include <math.h>

#include "surekern/core/philox.h"
#include "surekern/topp/ranking.h"

namespace surekern::detail {

/// The cut that keeps the shortest prefix whose count, or mass, reaches `target`. At most eight passes.
SUREKERN_EITHER_SIDE
template <class Row>
SUREKERN_HOST_DEVICE Depth select_prefix(Row& row, bool by_mass, uint64_t target) {
  Depth first = 0;
  for (int bits = 64;;) {
    const int shift = greater(bits - kBinBits, bits > 32 ? 32 : 0);
    const Bin bin = row.find_bin({first, first + (kKeepAll >> (64 - bits)), shift, by_mass, target});
    first += Depth{bin.index} << shift;
    target -= bin.measure_before;
    if (shift == 0 || bin.count == (by_mass ? 1 : target)) return first + (Depth{1} << shift);
    // With the logit settled, what remains are ties, which differ only in the bits that ids use.
    bits = shift == 32 ? row.ranking.id_bits : shift;
  }
}

SUREKERN_HOST_DEVICE bool is_greedy(const RowSettings& settings) {
  return settings.temperature == 0 || settings.top_p == 0 || settings.top_k == 1;
}

SUREKERN_EITHER_SIDE
template <class Row>
SUREKERN_HOST_DEVICE Depth top_token(Row& row) {
  row.weigh(row.ranking.cut_below(row.ranking.highest));
  return row.pick(0);
}

SUREKERN_HOST_DEVICE Depth min_p_cut(const Ranking& ranking, const RowSettings& settings) {
  if (settings.min_p == 0) return kKeepAll;
  // In double, so that the cut falls between the very floats that the exact threshold lies between.
  const double threshold = ranking.highest + double(settings.temperature) * log(double(settings.min_p));
  const float nearest = float(greater(threshold, -0x1.fffffep127));
  return ranking.cut_below(nearest) - (nearest < threshold ? Depth{1} << 32 : 0);
}

/// What top-k and min-p leave, and what top-p will be measured against. The row was last weighed at `cut`.
struct Candidates {
  Depth cut;
  Mass mass;
  /// A token is in the nucleus if the mass that ranks above it is less than this.
  Mass nucleus;

  SUREKERN_HOST_DEVICE bool all_in_nucleus() const { return nucleus >= mass; }
};

SUREKERN_EITHER_SIDE
template <class Row>
SUREKERN_HOST_DEVICE Candidates find_candidates(Row& row, const RowSettings& settings) {
  const bool has_top_k = settings.top_k > 0 && settings.top_k < row.vocabulary;
  const Depth top_k_cut = has_top_k ? select_prefix(row, false, uint64_t(settings.top_k)) : kKeepAll;
  const Depth cut = lesser(top_k_cut, min_p_cut(row.ranking, settings));
  if (settings.top_p == 1) return {cut, row.weigh(cut), ~Mass{0}};

  const Mass total = row.weigh(top_k_cut);
  const Mass nucleus = greater(Mass(ceil(double(total) * settings.top_p)), Mass{1});
  return {cut, cut == top_k_cut ? total : row.weigh(cut), nucleus};
}

/// The cut that all the filters together make.
SUREKERN_EITHER_SIDE
template <class Row>
SUREKERN_HOST_DEVICE Depth find_cut(Row& row, const RowSettings& settings) {
  if (is_greedy(settings)) return top_token(row) + 1;
  const Candidates candidates = find_candidates(row, settings);
  return candidates.all_in_nucleus() ? candidates.cut : select_prefix(row, true, candidates.nucleus);
}

/// Draws without finding the nucleus's edge. One weighing tells whether a drawn candidate is inside. If it is
/// not, the whole nucleus ranks above it, and that same weighing serves the next draw. Each round is exact,
/// given that it accepts; after a few, selection finds the edge, which bounds the time.
SUREKERN_EITHER_SIDE
template <class Row>
SUREKERN_HOST_DEVICE int32_t draw_token(Row& row, const RowSettings& settings) {
  constexpr uint64_t kRounds = 6;
  if (is_greedy(settings)) return id_at(top_token(row));
  Candidates candidates = find_candidates(row, settings);
  for (uint64_t round = 0;; ++round) {
    const bool last = round == kRounds;
    if (last) candidates.mass = row.weigh(select_prefix(row, true, candidates.nucleus));
    const uint64_t random = philox(settings.seed, settings.step, settings.stream | round << 56);
    const Depth token = row.pick(uniform_below(random, candidates.mass));
    if (last || candidates.all_in_nucleus()) return id_at(token);
    candidates.mass = row.weigh(token);
    if (candidates.mass < candidates.nucleus) return id_at(token);
  }
}

}  // namespace surekern::detail
