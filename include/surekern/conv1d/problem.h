// What the causal convolution computes, for every kernel.
//
// A call has two parts. The body convolves each row of x as one sequence after zeros, and knows nothing of
// states, slots or offsets. Then the ends are put right: for each sequence and channel, one owner reads the
// old state, redoes the first W - 1 outputs and writes the new state. A short call is all ends.
#pragma once

#include "surekern/core/overlap.h"
#include "surekern/core/packing.h"
#include "surekern/core/slots.h"

namespace surekern::detail::conv1d {

inline constexpr int kMaxConvWidth = 8;

struct ConvSequence {
  int64_t index;  ///< On the batch axis, which packed sequences do not use.
  int64_t first, length;
  int64_t row, row_out;
  /// The state's entries that count, from the oldest. The input at time t < 0 is entry `kept + t`, or zero.
  int64_t kept;
  /// Padding, or a value out of range. Every output is then `blank`, and the state is not touched.
  bool is_blank;
  float blank;
};

/// Packed arrays have a batch axis of size 1 here.
struct Conv1dProblem {
  enum { kBatch, kChannel, kTime };

  int64_t batch, channels, length, sequences;
  int64_t state_length;
  int width;
  bool silu;
  /// `out` may be `x`, so there can be no body.
  bool is_update;
  Strided<3> x, out, state, state_out;
  Strided<2> weight;
  Strided<1> bias, rewind;
  Slots slots;
  Packing packing;
  Extent x_extent;

  /// A few steps do not fill a vector.
  bool has_body() const { return !is_update && out && (packing || length >= 8); }

  /// Whether the body walks along time, rather than across channels.
  bool walks_along_time() const {
    return std::abs(out.strides[kTime]) == 1 && out.strides[kChannel] != 1 && x.strides[kChannel] != 1;
  }

  bool may_be_blank() const { return slots.are_given() || rewind || packing; }

  /// How many of each sequence's first outputs the ends write.
  int64_t end_steps() const { return !has_body() ? length : state || may_be_blank() ? width - 1 : 0; }
  bool has_ends() const { return state_out || may_be_blank() || end_steps() > 0; }

  /// The problem that makes state_out a copy of state.
  Conv1dProblem state_copy() const {
    Conv1dProblem copy = *this;
    copy.x = copy.out = {};
    copy.slots.read = copy.slots.written = copy.slots.has_state = copy.rewind = {};
    copy.packing = {};
    copy.batch = copy.sequences = slots.rows_out;
    copy.length = 0;
    return copy;
  }

  /// The tokens after the last packed sequence count as one more, which is padding.
  SUREKERN_HOST_DEVICE int64_t sequence_count() const { return sequences + bool(packing); }

  SUREKERN_HOST_DEVICE ConvSequence sequence(int64_t number) const {
    ConvSequence found{number, 0, length, 0, 0, 0, true, 0.0f};
    if (packing) {
      const Interval<int64_t> tokens = packing.tokens_of(number);
      found.index = 0;
      found.first = tokens.begin;
      found.length = greater<int64_t>(tokens.end - tokens.begin, 0);
      if (number == sequences) return found;
    }
    const Slots::Use use = slots.of(number);
    found.row = use.row;
    found.row_out = use.row_out;
    const int64_t forgotten = rewind ? rewind.integer(number) : 0;
    const bool reads = state && slots.continues(number);
    if (use.is_padding()) return found;
    found.is_blank = slots.is_out_of_range(use) || uint64_t(forgotten) > uint64_t(state_length - (width - 1));
    found.blank = kNaN;
    found.kept = reads && !found.is_blank ? state_length - forgotten : 0;
    return found;
  }

  /// One time step of a sequence, from one channel on. Null stands for zeros.
  template <class T>
  struct Step {
    const T* first;
    int64_t stride;
  };

  template <class T>
  SUREKERN_HOST_DEVICE Step<T> input(const ConvSequence& of, int64_t channel, int64_t t) const {
    if (t >= 0) return {x.at<const T>(of.index, channel, of.first + t), x.strides[kChannel]};
    if (t < -of.kept) return {nullptr, 0};
    return {state.at<const T>(of.row, channel, of.kept + t), state.strides[kChannel]};
  }

  /// Entry e of the new state is the input at `length - S + e`. In place, each must be read before it is
  /// overwritten: after a rewind of more than `length`, that takes the newest first.
  SUREKERN_HOST_DEVICE bool writes_newest_first(const ConvSequence& of) const {
    return of.kept + of.length < state_length;
  }
};

}  // namespace surekern::detail::conv1d
