// Which kernels find a scan's gradients on a GPU, and how their scratch memory is laid out.
//
// Nothing here depends on the device, because the size of the scratch must not.
#pragma once

#include "surekern/scan/backward/shares.h"
#include "surekern/scan/tuning.h"

namespace surekern::detail::scan {

/// Of an H100. Sums are cut into parts so as to fill that many.
inline constexpr int kUsualMultiprocessors = 132;
inline constexpr int kGeneralThreads = 128, kGeneralEntries = 8, kGeneralSpan = 64;
inline constexpr int kPairThreads = 256, kPanelChannels = 64;

SUREKERN_HOST_DEVICE int narrow_blocks_a_group(const ScanProblem& problem) {
  return ceil_div(problem.group_heads, kNarrowChannels);
}

/// Those of them that add to one share of dB and dC in turn. Each ends about half a chunk after the one
/// before, which a longer sequence can better afford.
inline int blocks_a_relay(const ScanProblem& problem) {
  const int64_t mean_length = problem.batch * problem.length / greater<int64_t>(problem.sequences, 1);
  return int(lesser<int64_t>(greater<int64_t>(mean_length / (8 * kChunkTokens), 4), 16));
}

/// Calls `body` with the entries that the general kernels' variant has room for, as a constant.
template <class Body>
auto dispatch_general_size(int state_size, Body body) {
  return dispatch_size<16, 64, 128, kMostSize>(state_size, body);
}
SUREKERN_HOST_DEVICE int general_tiles(const GradientProblem& problem, int size) {
  return ceil_div(problem.group_channels(), kGeneralThreads * kGeneralEntries / size);
}

/// The channels that the pair kernels take at once. float16 keeps states of twice the size.
constexpr int pair_panel(DType dtype) {
  return dtype == DType::float16 ? kPanelChannels / 2 : kPanelChannels;
}

/// The tokens between two boundaries, or a sequence's end.
struct Span {
  int64_t sequence, index, first, row, row_out;
  int tokens;
  bool is_first, is_last, reads_state;

  static SUREKERN_HOST_DEVICE int64_t count(const ScanProblem& problem, int size) {
    return problem.packing ? problem.packing.tiles(size)
                           : problem.batch * ceil_div<int64_t>(problem.length, size);
  }

  /// False if that number has no tokens, or only padding.
  SUREKERN_HOST_DEVICE bool find(const ScanProblem& problem, int64_t number, int size) {
    Packing::Place place;
    if (problem.packing) {
      place = problem.packing.place(number, size);
    } else {
      const Division each = divide(number, ceil_div<int64_t>(problem.length, size));
      place = {each.quotient, each.remainder};
    }
    const ScanSequence of = problem.sequence(place.number);
    const int64_t before = place.tile * size, left = of.length - before;
    *this = {place.number, of.index,     of.first + before,
             of.row,       of.row_out,   int(lesser<int64_t>(left, size)),
             before == 0,  left <= size, of.reads_state};
    return left > 0 && !of.is_blank;
  }
};

/// An item of the pair kernels: a span, and some of one group's heads. A step takes a panel of a head's
/// channels.
struct alignas(16) PairWork : Span {
  int64_t number;
  int group, part, first_head, heads;
  /// At the first head. Null for zeros.
  const char *state, *change;

  /// The last token's pairs with the state after it cross no decay of the span. To leave them out of both
  /// sums spares a cancellation.
  SUREKERN_HOST_DEVICE bool has_successor(int row) const { return row + 1 < tokens; }
};

/// Of the pair kernels' blocks, which each take some of a group's heads, in the fewest waves.
inline int pair_parts(const GradientProblem& problem) {
  // In panels: what a block takes to start and end, and to write a share that is read again.
  constexpr int kFixedCost = 3, kShareCost = 2, kMostParts = 32;
  const int panels = ceil_div(problem.head_size, kPanelChannels);
  const int64_t spans = problem.tokens() / span_of(problem.rule) + ceil_div<int64_t>(problem.sequences, 2);
  const int64_t blocks = spans * problem.groups * (problem.rule == Rule::delta ? 1 : 2);
  const auto cost = [&](int parts) {
    return ceil_div<int64_t>(blocks * parts, kUsualMultiprocessors) *
           (ceil_div(problem.group_heads, parts) * panels + kFixedCost + (parts > 1 ? kShareCost : 0));
  };
  int best = 1;
  for (int parts = 2; parts <= lesser(problem.group_heads, kMostParts); ++parts)
    best = cost(parts) < cost(best) ? parts : best;
  return best;
}

/// What a pair kernel finds for a token, and for 16 tokens: see pairs.cuh.
struct alignas(8) TokenTerms {
  float balance, direct;
};
struct alignas(8) BlockTerms {
  /// `skipped` is dy . x, for D.
  float crossing, skipped;
};

template <int kSpan>
struct PairTerms {
  TokenTerms tokens[kSpan];
  BlockTerms blocks[kSpan / 16];
};

/// Of one head: c, in powers of two, and d or beta. Padding has a log-decay and a weight of 0.
template <int kSpan>
struct alignas(16) SpanDecays {
  float log_sums[kSpan], weights[kSpan];
};

/// `recurrent` stands for the general kernels. Only they have the precision to normalise keys of one entry.
inline ScanKernel choose_gradient_kernel(const GradientProblem& problem) {
  const bool is_general =
      problem.tokens() == 0 || problem.heads == 0 || (problem.l2_norm && problem.state_size == 1);
  return is_general ? ScanKernel::recurrent : kernel_for_sequences(problem);
}

struct GradientParams {
  GradientProblem problem;
  ScanKernel kernel;
  int span;
  int64_t spans;
  Shares shares;
  Boundaries states, changes;
  /// Of the walks' schedule.
  void* walk_scratch = nullptr;
  /// For the narrow kernel: see narrow/relay.cuh. The counts start as zeros, with the parameters' shares.
  int* relay_counts = nullptr;
  int relay_blocks = 0;

  /// The rest is for the chunked kernels. A group's heads are cut into `head_parts`.
  int head_parts = 1;
  KeptValues errors{}, value_changes{};
  /// dy
  Strided<4> gated;
  /// For each span and head, a SpanDecays and a few PairTerms.
  void *decays = nullptr, *terms = nullptr;
  PairWork* works = nullptr;
  size_t bytes;

  GradientParams(const GradientProblem& given, void* scratch)
      : problem(given),
        kernel(choose_gradient_kernel(given)),
        span(kernel == ScanKernel::chunked  ? span_of(given.rule)
             : kernel == ScanKernel::narrow ? kChunkTokens
                                            : kGeneralSpan),
        spans(Span::count(given, span)) {
    Arena arena(scratch);
    if (kernel == ScanKernel::chunked) {
      lay_out_chunked(arena);
    } else if (kernel == ScanKernel::narrow) {
      lay_out_narrow(arena);
    } else {
      const int size = dispatch_general_size(problem.state_size, [](auto entries) { return entries(); });
      const int64_t wanted_parts =
          ceil_div<int64_t>(8 * kUsualMultiprocessors, greater<int64_t>(spans * problem.groups, 1));
      shares = {arena,
                problem,
                {spans, int(lesser<int64_t>(general_tiles(problem, size), wanted_parts)), true, false}};
      const int64_t head_bytes = sizeof(float) * problem.head_size * size;
      states = take_boundaries(arena, head_bytes, false);
      changes = take_boundaries(arena, head_bytes, false);
    }
    if (kernel != ScanKernel::recurrent)
      walk_scratch = arena.take<char>(int64_t(ScratchLayout(problem).bytes));
    bytes = arena.bytes();
  }

  SUREKERN_HOST_DEVICE int64_t pair_items() const { return spans * problem.groups * head_parts; }

 private:
  Boundaries take_boundaries(Arena& arena, int64_t head_bytes, bool has_edges) const {
    const int64_t each = greater<int64_t>(ceil_div<int64_t>(problem.length, span) - 1, 0),
                  inside = problem.batch * each, slots = inside + (has_edges ? problem.sequences : 0);
    return {arena.take<char>(slots * problem.heads * head_bytes),
            bits_for(span),
            problem.heads,
            head_bytes,
            each,
            inside};
  }

  void lay_out_narrow(Arena& arena) {
    const int64_t parts = ScratchLayout(problem).most_parts;
    const int blocks = narrow_blocks_a_group(problem);
    relay_blocks = blocks_a_relay(problem);
    relay_counts = arena.take<int>(1 + (parts + problem.sequence_count()) * problem.groups * blocks);
    // A packed part's number follows from its first token: see narrow/kernel.cuh.
    const int64_t owners = problem.packing ? problem.sequences + (parts > 0 ? 2 * (parts + 1) : 0)
                                           : greater(parts, problem.sequences);
    shares = {arena, problem, {owners, ceil_div(blocks, relay_blocks), false, true, kNarrowEntries}};
    states = changes =
        take_boundaries(arena, kept_entry_bytes(size_of(problem.v.dtype)) * kNarrowEntries, false);
  }

  void lay_out_chunked(Arena& arena) {
    const int entries = dispatch_chunked_size(problem.state_size, [](auto size) { return size(); });
    const int slices = ceil_div(problem.head_size, kSliceChannels),
              parts_each = problem.v.dtype == DType::float16 ? 2 : 1;
    const bool is_delta = problem.rule == Rule::delta;
    head_parts = pair_parts(problem);
    shares = {arena, problem, {spans, head_parts > 1 ? head_parts : 0, false, false}};
    const int64_t head_bytes = int64_t{sizeof(BFloat16)} * slices * kSliceChannels * entries * parts_each;
    states = take_boundaries(arena, head_bytes, problem.given.state);
    changes = take_boundaries(arena, head_bytes, problem.given.grad_state_out);
    for (KeptValues* values : {&errors, &value_changes})
      *values = {
          arena.take<KeptRow>(is_delta ? problem.tokens() * problem.heads * slices * KeptValues::kStrips : 0),
          slices, problem.tokens()};
    gated = problem.grad_out;
    if (problem.given.gate) {
      gated =
          arena.take_array<4, BFloat16>({problem.batch, problem.length, problem.heads, problem.head_size});
      gated.dtype = problem.v.dtype;
    }
    // The selective scan's come from both sides of each panel, which a small GPU halves.
    const int terms_each = is_delta ? 1 : 2 * ceil_div(problem.head_size, kPanelChannels / 2);
    works = arena.take<PairWork>(pair_items());
    decays = arena.take<SpanDecays<16>>(spans * problem.heads * (span / 16));
    terms = arena.take<PairTerms<16>>(spans * problem.heads * terms_each * (span / 16));
  }
};

}  // namespace surekern::detail::scan
