// A band: the unit of work of the tensor core kernels' passes.
#pragma once

#include "surekern/fmha/backward/passes.h"
#include "surekern/fmha/backward/spans.cuh"

namespace surekern::detail::fmha {

/// What a pass of either kernel is launched with.
struct PassParams {
  GradientProblem problem;
  BandOrder order;
  /// Of the mask's rows: see spans.cuh.
  Strided<3> spans;
  GradientAccess access;
};

/// By a whole warp. The queries that the mask lets see a band's keys, and those that see them all unchanged.
SUREKERN_DEVICE MaskSpan transpose_spans(const Strided<3>& spans, const Band<int>& band) {
  const Interval<int> keys = band.live.shifted(band.first_row);
  SpanOfFlags flags;
#pragma unroll 1
  for (int row = band.met.begin + threadIdx.x % 32; row < band.met.end; row += 32) {
    bool is_seen = false, is_clear = true;
#pragma unroll 1
    for (int head = 0; head < (spans.strides[1] == 0 ? 1 : band.heads); ++head) {
      const MaskSpan span = *spans.at<const MaskSpan>(band.index, band.head + head, row);
      is_seen |= !span.seen.within(keys).empty();
      is_clear &= span.clear.covers(keys);
    }
    flags.add(row, is_seen, is_clear);
  }
  return flags.of_warp();
}

/// By a whole warp.
template <class Tiles>
SUREKERN_DEVICE Band<int> describe_band(const PassParams& params, int number) {
  const GradientProblem& problem = params.problem;
  const ItemOrder::Item item = params.order.item(number);
  const unsigned heads = unsigned(problem.head_count(Tiles::kOwnsKeys)), index = item.flat_head / heads;
  // The first keys are seen by the most queries.
  const int tile = Tiles::kOwnsKeys ? params.order.early.query_tiles - 1 - item.query_tile : item.query_tile;
  Band<int> band =
      problem.band<int>(Tiles::kOwnsKeys, index, item.flat_head - index * heads, tile, Tiles::kRows);
  if (Tiles::kOptions && problem.mask && !band.met.empty() && band.heads > 0) {
    const MaskSpan span =
        Tiles::kOwnsKeys ? transpose_spans(params.spans, band)
                         : join_spans(params.spans, band.index, band.head, band.first_row, band.live.end);
    band.met = band.met.within(span.seen);
    band.clear = span.clear;
    if (band.met.empty()) band.met = {0, 0};
  }
  return band;
}

/// A band's steps: its tiles of others from last to first, so that the bands of a causal call share them in
/// L2, and for each the query heads in turn.
template <class Tiles>
class Steps {
 public:
  SUREKERN_DEVICE Steps(Interval<int> met, int heads)
      : first_other(met.begin + (ceil_div(met.end - met.begin, Tiles::kOthers) - 1) * Tiles::kOthers),
        end_(heads > 0 ? met.begin : INT32_MAX),
        heads_(heads) {}

  SUREKERN_DEVICE bool any_left() const { return first_other >= end_; }

  SUREKERN_DEVICE void advance() {
    if (Tiles::kOwnsKeys && ++head < heads_) return;
    head = 0;
    first_other -= Tiles::kOthers;
  }

  int first_other;
  int head = 0;  ///< From the band's first.

 private:
  int end_, heads_;
};

/// The `RowTerms` of a step's queries, in shared memory.
template <int kQueries>
struct alignas(16) StepTerms {
  float lse[kQueries], delta[kQueries], share[kQueries];

  SUREKERN_DEVICE void set(int query, const RowTerms& terms) {
    lse[query] = terms.lse;
    delta[query] = terms.delta;
    share[query] = terms.share;
  }
};

/// Of a query of a step, which may be past the last.
template <class Tiles>
SUREKERN_DEVICE RowTerms load_terms(const GradientProblem& problem, const Band<int>& band,
                                    const Steps<Tiles>& step, int query) {
  const int row = step.first_other + query;
  return query < Tiles::kOthers && row < band.met.end
             ? problem.terms_of(band.index, band.head + step.head, row)
             : RowTerms{};
}

}  // namespace surekern::detail::fmha
