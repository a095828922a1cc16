// What the scans compute, for every kernel.
//
// Both are linear attention. A channel is one column of a head's values, and has a state s of its own:
//
//   selective scan    s = decay * s + d v k                      y = (s . q + D v) * silu(gate)
//   delta rule        s = decay * s + beta (v - decay s . k) k   y = scale s . q
//
// In the selective scan, q, k and v are C, B and x. The heads of a group share q and k.
#pragma once

#include "surekern/core/packing.h"
#include "surekern/core/slots.h"

namespace surekern::detail::scan {

inline constexpr int kMostSize = 256;
/// Added to a sum of squares by `l2_norm`.
inline constexpr float kNormEpsilon = 1e-6f;

/// In `by_entry`, the selective scan has a decay for each entry of a state, as in Mamba-1.
enum class Rule { selective, by_entry, delta };

struct ScanSequence {
  int64_t index;  ///< On the batch axis, which packed sequences do not use.
  int64_t first, length;
  int64_t row, row_out;
  bool reads_state;
  /// Padding, or a slot out of range. Every output is then `blank`, and no state is touched.
  bool is_blank;
  float blank;
};

/// Packed arrays have a batch axis of size 1 here.
struct ScanProblem {
  Rule rule;
  int64_t batch, length, sequences;
  int heads, groups, group_heads;
  int head_size, state_size;
  /// (batch, token, head or group, column)
  Strided<4> q, k, v, gate, out;
  /// (batch, token, head). `step` is dt, or the delta rule's g.
  Strided<3> step, beta;
  /// (head, entry) and (head, column)
  Strided<2> A, D;
  Strided<1> dt_bias;
  /// (batch, token): where the selective scan's decay is 0.
  Strided<2> resets;
  /// The kernel and its scratch depend on it. A call that is being traced has no addresses to tell by.
  bool has_resets;
  bool softplus, l2_norm;
  float dt_min, dt_max, scale;

  /// (row, head, column, entry)
  Strided<4> state, state_out;
  Slots slots;
  /// (sequence, token): the row for the state after each token.
  Strided<2> step_slots;
  Packing packing;
  bool is_update, is_invariant;
  /// The walk of a state's gradient, from the last token to the first. It starts from the row that the scan
  /// wrote, and ends in a row for each sequence.
  bool is_reversed;

  SUREKERN_HOST_DEVICE int channels() const { return heads * head_size; }
  /// The tokens after the last packed sequence count as one more, which is padding.
  SUREKERN_HOST_DEVICE int64_t sequence_count() const { return sequences + bool(packing); }

  /// Not 0 at a reset. It is the byte in memory, because a GPU would wait for it to make a bool.
  SUREKERN_HOST_DEVICE uint32_t reset_at(int64_t index, int64_t token) const {
    return resets ? *resets.at<const uint8_t>(index, token) : 0;
  }

  SUREKERN_HOST_DEVICE Interval<int64_t> tokens_of(int64_t number) const {
    return packing ? packing.tokens_of(number) : Interval<int64_t>{0, length};
  }

  SUREKERN_HOST_DEVICE ScanSequence sequence(int64_t number) const {
    const Interval<int64_t> tokens = tokens_of(number);
    ScanSequence found{
        packing ? 0 : number, tokens.begin, tokens.end - tokens.begin, 0, 0, false, true, 0.0f};
    if (number == sequences) return found;
    Slots::Use use = slots.of(number);
    if (step_slots) {
      use.row_out = 0;
      SUREKERN_KEEP_ROLLED
      for (int64_t token = 0; token < length; ++token)
        use.row_out = greater(use.row_out, step_slots.integer(number, token));
    }
    if (use.is_padding()) return found;
    found.row = use.row;
    found.row_out = use.row_out;
    found.reads_state = state && slots.continues(number);
    found.is_blank = slots.is_out_of_range(use);
    found.blank = kNaN;
    if (is_reversed) found.row = use.row_out, found.row_out = number, found.reads_state = bool(state);
    return found;
  }

  /// The problem that makes state_out a copy of state.
  ScanProblem state_copy() const {
    ScanProblem copy = *this;
    copy.slots.read = copy.slots.written = copy.slots.has_state = {};
    copy.packing = {};
    copy.batch = copy.sequences = slots.rows_out;
    copy.length = 0;
    return copy;
  }
};

}  // namespace surekern::detail::scan
