// The last step of the backward pass, on either device: adding up the shares of shares.h.
#pragma once

#include <cmath>

#include "surekern/scan/backward/shares.h"

namespace surekern::detail::scan {

/// For one token of one group, by `kLanes` lanes. It also writes what padding gets.
template <int kLanes>
class TokenSums {
 public:
  SUREKERN_HOST_DEVICE TokenSums(const GradientProblem& problem, int64_t token, int group, int lane)
      : problem_(problem), token_(token), place_(divide(token, problem.length)), group_(group), lane_(lane) {}

  /// `add_lanes(value)` gives every lane the sum.
  SUREKERN_EITHER_SIDE
  template <class AddLanes>
  SUREKERN_HOST_DEVICE void finish(const Shares& shares, AddLanes add_lanes) const {
    if (problem_.heads == 0) return fill(0);
    if (problem_.packing || problem_.slots.are_given()) {
      const ScanSequence sequence =
          problem_.sequence(problem_.packing ? problem_.packing.sequence_of(token_) : place_.quotient);
      if (sequence.is_blank) return fill(sequence.blank);
    }
    if (shares.keys) add_keys(shares, add_lanes);
    add_columns(shares.steps, problem_.grad_step);
    add_columns(shares.betas, problem_.grad_beta);
  }

 private:
  template <int kRank, class... Ints>
  SUREKERN_HOST_DEVICE void store(const Strided<kRank>& array, float value, Ints... indices) const {
    if (array) array.set_real(value, place_.quotient, place_.remainder, indices...);
  }

  SUREKERN_HOST_DEVICE void fill(float value) const {
    SUREKERN_KEEP_ROLLED
    for (int entry = lane_; entry < problem_.state_size; entry += kLanes) {
      store(problem_.grad_q, value, group_, entry);
      store(problem_.grad_k, value, group_, entry);
    }
    SUREKERN_KEEP_ROLLED
    for (int channel = lane_; channel < problem_.group_channels(); channel += kLanes) {
      const int head = group_ * problem_.group_heads + channel / problem_.head_size,
                column = channel % problem_.head_size;
      store(problem_.out, value, head, column);
      store(problem_.grad_gate, value, head, column);
      if (column > 0) continue;
      store(problem_.grad_step, value, head);
      store(problem_.grad_beta, value, head);
    }
  }

  SUREKERN_HOST_DEVICE void add_columns(const Strided<4>& shares, const Strided<3>& total) const {
    SUREKERN_KEEP_ROLLED
    for (int number = lane_; shares && total && number < problem_.group_heads; number += kLanes) {
      const int head = group_ * problem_.group_heads + number;
      const float* const columns = shares.at<const float>(place_.quotient, place_.remainder, head);
      float sum = 0;
      for (int column = 0; column < problem_.head_size; ++column) sum += columns[column];
      store(total, sum, head);
    }
  }

  /// The first part takes the sums. With x^ = x / n, dx = (dx^ - x (x . dx^) / n^2) / n.
  SUREKERN_EITHER_SIDE
  template <class AddLanes>
  SUREKERN_HOST_DEVICE void add_keys(const Shares& shares, AddLanes add_lanes) const {
    const int size = problem_.state_size;
    float* const first = shares.keys_at(problem_, token_, group_, 0);
    const auto share = [&](int cell) -> float& {
      return first[cell < size ? cell : cell - size + shares.key_entries];
    };
    const auto key = [&](int cell) {
      return (cell < size ? problem_.q : problem_.k)
          .real(place_.quotient, place_.remainder, group_, cell < size ? cell : cell - size);
    };
    const auto store_key = [&](int cell, float value) {
      store(cell < size ? problem_.grad_q : problem_.grad_k, value, group_, cell < size ? cell : cell - size);
    };
    float q_dot = 0, k_dot = 0, q_squares = 0, k_squares = 0;
    SUREKERN_KEEP_ROLLED
    for (int cell = lane_; cell < 2 * size; cell += kLanes) {
      const float sum = sum_of(&share(cell), shares.key_parts, 2 * shares.key_entries);
      if (!problem_.l2_norm) {
        store_key(cell, sum);
        continue;
      }
      const float x = key(cell);
      share(cell) = sum;
      cell < size ? (q_dot += x * sum, q_squares += x * x) : (k_dot += x * sum, k_squares += x * x);
    }
    if (!problem_.l2_norm) return;
    const float q_factor = 1 / sqrtf(add_lanes(q_squares) + kNormEpsilon),
                k_factor = 1 / sqrtf(add_lanes(k_squares) + kNormEpsilon);
    const float along_q = add_lanes(q_dot) * q_factor * q_factor,
                along_k = add_lanes(k_dot) * k_factor * k_factor;
    SUREKERN_KEEP_ROLLED
    for (int cell = lane_; cell < 2 * size; cell += kLanes) {
      const bool is_q = cell < size;
      const float factor = is_q ? q_factor : k_factor;
      // With one entry the difference would cancel, all but this.
      const float across = size == 1 ? share(cell) * kNormEpsilon * factor * factor
                                     : share(cell) - key(cell) * (is_q ? along_q : along_k);
      store_key(cell, across * factor);
    }
  }

  static SUREKERN_HOST_DEVICE float sum_of(const float* terms, int count, int stride) {
    constexpr int kInFlight = 16;
    float sum = 0;
    SUREKERN_KEEP_ROLLED
    for (; count >= kInFlight; count -= kInFlight, terms += kInFlight * stride) {
      float run = 0;
      SUREKERN_UNROLLED
      for (int i = 0; i < kInFlight; ++i) run += terms[i * stride];
      sum += run;
    }
    for (int i = 0; i < count; ++i) sum += terms[i * stride];
    return sum;
  }

  const GradientProblem& problem_;
  int64_t token_;
  /// In the batch, and in the sequence.
  Division place_;
  int group_, lane_;
};

/// For one element of the old state. Several sequences may have read its row.
SUREKERN_HOST_DEVICE void gather_state(const GradientProblem& problem, const Shares& shares, int64_t row,
                                       int head, int column, int entry) {
  const StateReaders::Row use = problem.readers.use_of(row, problem);
  const bool is_copied = problem.copies_other_rows && problem.state_out && !use.is_written;
  float sum = is_copied ? problem.state_out.real(row, head, column, entry) : 0.0f;
  SUREKERN_KEEP_ROLLED
  for (int64_t reader = use.first_reader; reader != StateReaders::kNone;
       reader = problem.readers.after(reader)) {
    if (problem.slots.continues(reader)) sum += *shares.entering.at<const float>(reader, head, column, entry);
  }
  problem.grad_state.set_real(sum, row, head, column, entry);
}

}  // namespace surekern::detail::scan
