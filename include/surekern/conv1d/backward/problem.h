// What the gradients of the causal convolution are, for every kernel.
//
//   z[t] = bias + sum_i w[i] x[t - (W - 1) + i]         dz[t] = grad_out[t] * activation'(z[t])
//   dx[t] = sum_i w[i] dz[t + (W - 1) - i]              dw[i] = sum_t dz[t] x[t - (W - 1) + i]
//
// z is computed again. The body finds dx, and the part sums of dw and of dbias = sum_t dz[t]. Then the ends
// add what passes through the states.
#pragma once

#include <cmath>

#include "surekern/conv1d/problem.h"
#include "surekern/core/part_sums.h"
#include "surekern/core/state_readers.h"

namespace surekern::detail::conv1d {

/// `out` is x's gradient, and `state_out` the new state's, which is read.
struct ConvGradientProblem : Conv1dProblem {
  Strided<3> grad_out, grad_state;
  Strided<2> grad_weight;
  Strided<1> grad_bias;
  Extent grad_out_extent;
  bool copies_other_rows;
  /// The scratch that `readers` need, and then they themselves.
  size_t reader_bytes;
  StateReaders readers;

  /// Of all sequences, end to end.
  SUREKERN_HOST_DEVICE int64_t tokens() const { return batch * length; }

  /// A plane for each weight, and the last for the bias.
  PartSums part_sums(int64_t parts, void* memory = nullptr) const {
    PartSums sums{static_cast<float*>(memory), parts, channels, width + 1, {}};
    for (int i = 0; grad_weight && i < width; ++i) {
      sums.totals[i].data =
          static_cast<char*>(grad_weight.data) + grad_weight.offset(0, i) * size_of(grad_weight.dtype);
      sums.totals[i].dtype = grad_weight.dtype;
      sums.totals[i].strides[0] = grad_weight.strides[0];
    }
    sums.totals[width] = grad_bias;
    return sums;
  }

  /// Calls `body(sequence, begin, end)` with each sequence's steps among some of the `tokens`.
  SUREKERN_EITHER_SIDE
  template <class Body>
  SUREKERN_HOST_DEVICE void for_each_piece(int64_t token, int64_t end, Body body) const {
    int64_t number = packing ? packing.sequence_of(token) : divide(token, length).quotient;
    SUREKERN_KEEP_ROLLED
    for (end = lesser(end, tokens()); token < end && number < sequence_count(); ++number) {
      const ConvSequence of = sequence(number);
      const int64_t first = of.index * length + of.first;
      const int64_t begin = greater<int64_t>(token - first, 0), stop = lesser(end - first, of.length);
      token = greater(token, first + of.length);
      if (begin < stop) body(of, begin, stop);
    }
  }

  /// The ends have an owner for each sequence that leaves a state, and then for each row of the old state.
  SUREKERN_HOST_DEVICE int64_t leaving_owners() const { return state_out && out ? sequences : 0; }
  SUREKERN_HOST_DEVICE int64_t owners() const { return leaving_owners() + (grad_state ? slots.rows : 0); }

  template <class T>
  SUREKERN_HOST_DEVICE void finish_ends(int64_t owner, int64_t first_channel, int64_t end_channel) const {
    const auto for_each_entry = [&](int64_t first, int64_t stop, auto visit) {
      SUREKERN_KEEP_ROLLED
      for (int64_t channel = first_channel; channel < end_channel; ++channel) {
        SUREKERN_KEEP_ROLLED
        for (int64_t entry = first; entry < stop; ++entry) visit(channel, entry);
      }
    };
    if (owner < leaving_owners()) {
      const ConvSequence of = sequence(owner);
      const int64_t first = greater<int64_t>(of.length - state_length, 0);
      return for_each_entry(first, of.is_blank ? 0 : of.length, [&](int64_t channel, int64_t t) {
        T* const to = out.at<T>(of.index, channel, of.first + t);
        *to = from_float<T>(to_float(*to) + through_state<T>(of, channel, t));
      });
    }
    // Several sequences may have read this row. Its owner adds their shares in order.
    const int64_t row = owner - leaving_owners();
    const StateReaders::Row use = readers.use_of(row, *this);
    const bool is_copied = copies_other_rows && state_out && !use.is_written;
    for_each_entry(0, state_length, [&](int64_t channel, int64_t entry) {
      float sum = is_copied ? to_float(*state_out.at<const T>(row, channel, entry)) : 0.0f;
      SUREKERN_KEEP_ROLLED
      for (int64_t number = use.first_reader; number != StateReaders::kNone; number = readers.after(number)) {
        const ConvSequence of = sequence(number);
        const int64_t t = entry - of.kept;
        if (t < 0) sum += through_outputs<T>(of, channel, t) + through_state<T>(of, channel, t);
      }
      *grad_state.at<T>(row, channel, entry) = from_float<T>(sum);
    });
  }

 private:
  /// The gradient that the input at time t gets as an entry of the new state.
  template <class T>
  SUREKERN_HOST_DEVICE float through_state(const ConvSequence& of, int64_t channel, int64_t t) const {
    const int64_t entry = t - (of.length - state_length);
    return state_out && entry >= 0 ? to_float(*state_out.at<const T>(of.row_out, channel, entry)) : 0.0f;
  }

  /// For t < 0.
  template <class T>
  SUREKERN_HOST_DEVICE float through_outputs(const ConvSequence& of, int64_t channel, int64_t t) const {
    float gradient = 0;
    SUREKERN_KEEP_ROLLED
    for (int64_t step = 0; step < lesser(t + width, of.length); ++step) {
      float sum = bias ? bias.real(channel) : 0.0f;
      SUREKERN_KEEP_ROLLED
      for (int i = 0; silu && i < width; ++i) {
        const T* value = input<T>(of, channel, step - (width - 1) + i).first;
        sum = fmaf(weight.real(channel, i), value ? to_float(*value) : 0.0f, sum);
      }
      const float sigmoid = 1 / (1 + expf(-sum)),
                  slope = silu ? fmaf(sum * sigmoid, 1 - sigmoid, sigmoid) : 1.0f;
      const float dz = to_float(*grad_out.at<const T>(of.index, channel, of.first + step)) * slope;
      gradient = fmaf(weight.real(channel, t - step + width - 1), dz, gradient);
    }
    return gradient;
  }
};

}  // namespace surekern::detail::conv1d
