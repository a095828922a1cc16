// What each function does with a row once it has been read, written once for both devices.
//
// Beyond what filters.h lists, a `Row` provides:
//   Outcome filter(settings, draws, needs_kept)     apply_filters, or a quicker way to its outcome
//   logit_at(id), weight_at(id, discount)
//   tokens_above(id)                                for a task that `kRanksToken`
//   for_each_highest(count, visit), write_probabilities(out, stride, cut, scale)
//   is_leader()                                     true in one thread, which stores single results
#pragma once

#include "surekern/topp/filters.h"
#include "surekern/topp/logprobs/args.h"
#include "surekern/topp/sampler.h"
#include "surekern/topp/verify/args.h"

namespace surekern::detail::topp {

/// One row's part of a call.
struct RowCall {
  SamplingProblem::Offsets offsets;
  RowSettings settings;
  int64_t draft_probs;  ///< The offset of the row's, in elements.
  int32_t token;        ///< The row's given or drafted token, or one of these:
  static constexpr int32_t kNone = -1, kPastTheDrafts = -2;
};

struct RowTask {
  using Problem = SamplingProblem;
  static constexpr bool kRanksToken = false;

  static SUREKERN_HOST_DEVICE RowCall call(const SamplingProblem& problem, int64_t row,
                                           const SamplingProblem::Offsets& offsets) {
    return {offsets, problem.settings(row, offsets), 0, RowCall::kNone};
  }
  /// Whether the row needs neither reading nor a result.
  static SUREKERN_HOST_DEVICE bool skips(const RowCall&) { return false; }
};

// `has_token` is false for a row with a NaN, with only -inf, or with a setting out of range.

struct Draws : RowTask {
  SUREKERN_EITHER_SIDE
  template <class Row>
  static SUREKERN_HOST_DEVICE void finish(Row& row, const Problem& problem, const RowCall& call,
                                          bool has_token) {
    Draw draw;
    if (has_token)
      draw = finish_draw(row, problem, call.settings,
                         row.filter(call.settings, true, problem.needs_kept_mass()));
    if (row.is_leader()) problem.store(call.offsets, call.settings, draw);
  }
};

struct Probabilities : RowTask {
  SUREKERN_EITHER_SIDE
  template <class Row>
  static SUREKERN_HOST_DEVICE void finish(Row& row, const Problem& problem, const RowCall& call,
                                          bool has_token) {
    const Outcome outcome = has_token ? row.filter(call.settings, false, true) : Outcome{};
    row.write_probabilities(problem.row<float>(Problem::kOutLine, call.offsets),
                            problem.arrays[Problem::kOutLine].strides[0], outcome.cut,
                            has_token ? row.ranking.unit / float(outcome.mass) : kNaN);
  }
};

struct TopLogprobs : RowTask {
  SUREKERN_EITHER_SIDE
  template <class Row>
  static SUREKERN_HOST_DEVICE void finish(Row& row, const Problem& problem, const RowCall& call,
                                          bool has_token) {
    const auto count = uint32_t(problem.numbers.top_k);
    if (has_token) return row.for_each_highest(count, Store{problem, call, row.ranking, row.weigh(kKeepAll)});
    const Store store{problem, call, row.ranking, 0};
    SUREKERN_KEEP_ROLLED
    for (uint32_t place = 0; place < count && row.is_leader(); ++place) store.draw(place, {});
  }

 private:
  struct Store {
    const Problem& problem;
    const RowCall& call;
    const Ranking& ranking;
    Mass mass;

    SUREKERN_HOST_DEVICE void draw(uint32_t place, Draw found) const {
      problem.line(Problem::kOutLine, call.offsets).set_integer(found.token, place);
      *problem.line(Problem::kLogprobsLine, call.offsets).at<float>(place) = found.logprob;
    }
    SUREKERN_HOST_DEVICE void operator()(uint32_t place, Depth depth) const {
      draw(place, {id_at(depth), ranking.log_probability(ranking.lowest_logit(depth), mass)});
    }
  };
};

struct TokenLogprobs : RowTask {
  static constexpr bool kRanksToken = true;

  static SUREKERN_HOST_DEVICE RowCall call(const Problem& problem, int64_t, const Problem::Offsets& offsets) {
    RowCall call{offsets, problem.numbers, 0, 0};
    const int64_t token = problem.integer(Problem::kIndices, offsets, 0);
    if (uint64_t(token) < uint64_t(problem.vocabulary)) {
      call.token = int32_t(token);
    } else {
      call.settings.top_p = kNaN;  // not valid
    }
    return call;
  }

  SUREKERN_EITHER_SIDE
  template <class Row>
  static SUREKERN_HOST_DEVICE void finish(Row& row, const Problem& problem, const RowCall& call,
                                          bool has_token) {
    Draw rank;
    if (has_token) {
      const float logit = row.logit_at(call.token);
      rank.token = int32_t(row.tokens_above(call.token) + 1);
      rank.logprob = row.ranking.log_probability(logit, row.weigh(kKeepAll));
    }
    if (row.is_leader()) problem.store(call.offsets, call.settings, rank);
  }
};

/// With p the target's distribution and q the draft's, a draft d is accepted with probability p(d) / q(d),
/// and otherwise replaced by a draw from max(p - q, 0) (Leviathan et al., 2023; Chen et al., 2023). For a
/// draft that was certain, that is the same as drawing from p, and accepting d if it comes.
struct Verification : RowTask {
  using Problem = VerifyProblem;

  static SUREKERN_HOST_DEVICE RowCall call(const Problem& problem, int64_t row,
                                           const Problem::Offsets& offsets) {
    const Drafts& drafts = problem.drafts;
    const auto [sequence, position] = divide(row, drafts.most + 1);
    RowCall call{offsets, problem.settings(sequence, offsets), drafts.probs.offset(sequence, position),
                 RowCall::kNone};
    call.settings.step += uint64_t(position);
    const int64_t len = drafts.len(sequence),
                  id = position < drafts.most ? drafts.ids.integer(sequence, position) : -1;
    if (position > len) call.token = RowCall::kPastTheDrafts;
    if (position >= len || id < 0) return call;
    if (id < problem.vocabulary) {
      call.token = int32_t(id);
    } else {
      call.settings.top_p = kNaN;  // not valid
    }
    return call;
  }

  static SUREKERN_HOST_DEVICE bool skips(const RowCall& call) {
    return call.token == RowCall::kPastTheDrafts;
  }

  SUREKERN_EITHER_SIDE
  template <class Row>
  static SUREKERN_HOST_DEVICE void finish(Row& row, const Problem& problem, const RowCall& call,
                                          bool has_token) {
    Draw draw;
    if (has_token) {
      const Strided<3>& probs = problem.drafts.probs;
      const bool weighs_draft = probs && call.token >= 0;
      const Outcome outcome = row.filter(call.settings, true, weighs_draft);
      draw.token = !weighs_draft                    ? id_at(outcome.token)
                   : probs.dtype == DType::float32  ? accept_or_replace<float>(row, probs, call, outcome)
                   : probs.dtype == DType::bfloat16 ? accept_or_replace<BFloat16>(row, probs, call, outcome)
                                                    : accept_or_replace<Float16>(row, probs, call, outcome);
    }
    if (row.is_leader()) problem.store(call.offsets, call.settings, draw);
  }

 private:
  /// Rounds of the random stream that no draw of the filters reaches.
  static constexpr uint64_t kAcceptanceRound = 254, kReplacementRound = 255;

  SUREKERN_EITHER_SIDE
  template <class T, class Row>
  static SUREKERN_HOST_DEVICE int32_t accept_or_replace(Row& row, const Strided<3>& probs,
                                                        const RowCall& call, Outcome outcome) {
    const DraftDiscount<T> draft{probs.at<const T>() + call.draft_probs, probs.strides[2],
                                 float(outcome.mass) / row.ranking.unit};
    const float drafted = to_float(draft.probs[call.token * draft.stride]);
    if (!is_probability(drafted)) return -1;
    const bool is_kept = row.ranking.depth(row.logit_at(call.token), call.token) < outcome.cut;
    // With something left of its weight, p(d) > q(d). So a replacement is never the draft itself.
    if (is_kept && (row.weight_at(call.token, draft) > 0 ||
                    draw_position(call.settings, kAcceptanceRound, Mass(drafted * float(outcome.mass))) <
                        row.weight_at(call.token, NoDiscount{})))
      return call.token;
    const Mass left = row.weigh(outcome.cut, draft);
    // Nothing is left only if q covers p, by rounding or because it is no distribution.
    return id_at(left == 0 ? outcome.token
                           : row.pick(draw_position(call.settings, kReplacementRound, left), draft));
  }
};

}  // namespace surekern::detail::topp
