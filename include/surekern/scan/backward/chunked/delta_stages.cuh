// The shared memory of the delta rule's pair kernel, and the copies that fill it.
//
// On Hopper a block takes one item after another, and copies the start of the next during the end of the
// last. Elsewhere there is no room for two items' keys, and a block takes only one.
#pragma once

#include <climits>

#include "surekern/scan/backward/chunked/pairs.cuh"

namespace surekern::detail::scan {

/// Also the warpgroups that find their gradients.
inline constexpr int kQ = 0, kK = 1;

template <class T, int kEntries, bool kOnHopper>
struct DeltaPairShared {
  /// Any GPU has room for a stage of half a panel.
  static constexpr int kPanel = kOnHopper ? pair_panel(dtype_of<T>()) : kPanelChannels / 2;
  static constexpr int kSpan = span_of(Rule::delta), kBlocks = kSpan / 16, kSlices = kPanel / kSliceChannels;
  using Keys = SwizzledTile<kSpan, kEntries>[2];
  /// Each warpgroup's G, summed over the heads.
  using Weights = KeptStrips<kSpan>[2][kBlocks];

  struct Stage {
    SwizzledTile<kSpan, kPanelColumns> dy;
    KeptStrips<kSpan> e[kSlices], du[kSlices];
    /// S and dS
    KeptSlice<T, kEntries> states[2][kSlices];
    SpanDecays<kSpan> decays;

    /// After an item's last step, in the place of all but the decays.
    SUREKERN_DEVICE Weights& weights() {
      static_assert(sizeof(Weights) <= sizeof dy + sizeof e + sizeof du + sizeof states);
      return reinterpret_cast<Weights&>(dy);
    }
  };

  /// What the warps have found for one head's tokens.
  struct Terms {
    /// As the later one of a pair, from each warpgroup.
    float later[2][kSpan];
    /// As the earlier one, without its w: from each warp, with dS, and with itself.
    float earlier[2 * kBlocks][kSpan], leaving[kSpan], with_itself[kSpan];
    float through_span[2 * kBlocks];
  };

  /// Items are found two ahead. One without heads is the end.
  PairWork works[4];
  int64_t next_candidate;
  /// For q and k: f and 1 / n^2; and the inverse of the sum of squares.
  alignas(16) float factors[2][kSpan], inverse_squares[2][kSpan];
  Terms terms;
  Keys keys[1 + kOnHopper];
  Stage stages[2];

  SUREKERN_DEVICE PairWork& work_of(unsigned item) { return works[item % 4]; }
  SUREKERN_DEVICE Keys& keys_of(unsigned item) { return keys[item % (1 + kOnHopper)]; }

  /// Both by one thread.
  SUREKERN_DEVICE void find_item(const GradientParams& params, unsigned item) {
    PairWork found{};
#pragma unroll 1
    for (; found.heads == 0 && next_candidate < params.pair_items(); next_candidate += gridDim.x)
      found = params.works[next_candidate];
    work_of(item) = found;
  }

  SUREKERN_DEVICE void find_first_items(const GradientParams& params) {
    next_candidate = blockIdx.x;
#pragma unroll 1
    for (unsigned item = 0; item < 2; ++item) find_item(params, item);
  }
};

/// Goes through the steps of a block's items.
template <class T, class Shared>
class DeltaLoader {
 public:
  SUREKERN_DEVICE DeltaLoader(const GradientParams& params, const PairPlan& plan, Shared& shared)
      : params_(params), plan_(plan), shared_(shared) {}

  SUREKERN_DEVICE void start_copies(typename Shared::Stage& stage) {
    const PairWork& work = shared_.work_of(item_);
    if (work.heads == 0) return;
#pragma unroll 1
    for (int which = kQ; which <= kK && next_.head + next_.panel == 0; ++which)
      start_keys_copy<T>(shared_.keys_of(item_)[which], params_.problem, plan_, work, which == kQ);
    start_panel(stage, work, next_);
    next_.advance(plan_.panels);
    if (next_.head == work.heads) next_ = {}, ++item_;
  }

 private:
  static constexpr int kSpan = Shared::kSpan, kSlices = Shared::kSlices;

  SUREKERN_DEVICE void start_panel(typename Shared::Stage& stage, const PairWork& work,
                                   PanelPlace place) const {
    const GradientProblem& problem = params_.problem;
    const int head = work.first_head + place.head, first = place.panel * kSlices,
              column = place.panel * Shared::kPanel;
    start_span_copy(stage.dy, params_.gated, params_.gated.at<const T>(work.index, work.first, head, column),
                    work.tokens, lesser(problem.head_size - column, Shared::kPanel), plan_.copies_wide);
    const KeptValues& errors = params_.errors;
    const unsigned thread = fresh_thread_number(), token = thread % kSpan;
    const KeptRow* from = errors.at(head, first, work.index * problem.length + work.first + token) +
                          thread / kSpan * errors.tokens;
    const int strips = int(token) < work.tokens ? (errors.slices - first) * KeptValues::kStrips : 0;
    constexpr int kAtOnce = kCopyThreads / kSpan;
#pragma unroll
    for (int strip = 0; strip < kSlices * KeptValues::kStrips;
         strip += kAtOnce, from += kAtOnce * errors.tokens) {
      const int own = sizeof(KeptRow) * (strip * kSpan + thread);
      start_copy(shared_address(stage.e) + own, from, strip < strips);
      start_copy(shared_address(stage.du) + own, from + (params_.value_changes.rows - errors.rows),
                 strip < strips);
    }
    start_object_copy(stage.decays, static_cast<const SpanDecays<kSpan>*>(params_.decays) +
                                        (work.number * problem.heads + head));
    if (work.state)
      start_state_copy(stage.states[0], work.state, params_.states.head_bytes, place.head, first);
    if (work.change)
      start_state_copy(stage.states[1], work.change, params_.states.head_bytes, place.head, first);
  }

  const GradientParams& params_;
  const PairPlan& plan_;
  Shared& shared_;
  /// Only its lowest bits count.
  uint8_t item_ = 0;
  PanelPlace next_;
};

}  // namespace surekern::detail::scan
