// The channels that a task of either pass takes on the CPU, one in each lane, and the loads of their inputs.
#pragma once

#include "surekern/cpu/lanes.h"
#include "surekern/scan/decay.h"

namespace surekern::detail::scan {
inline namespace SUREKERN_ISA {

struct VectorMath {
  static Floats exp2(Floats x) { return power_of_two(x); }
  static Floats sigmoid(Floats x) { return detail::sigmoid(x); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return detail::multiply_add(a, b, c); }
};

/// Two chains of sums hide the latency of a multiply-add.
inline constexpr int kTaskVectors = 2, kTaskChannels = kTaskVectors * kLanes;
using Row = Floats[kTaskVectors];

/// One array's elements for a task's channels, which are neighbours in a group.
class ChannelLines {
 public:
  struct Channels {
    int count = 0;
    int heads[kTaskChannels], columns[kTaskChannels];
  };

  /// `offset(head, column)` is where a channel's line starts, and it runs along `axis`.
  template <int kRank, class Offset>
  ChannelLines(const Channels& channels, const Strided<kRank>& array, int axis, Offset offset) {
    for (int vector = 0, first = 0; vector < kTaskVectors; ++vector, first += kLanes) {
      lanes_[vector] = {
          array.data, array.dtype, array.strides[axis], lesser(greater(channels.count - first, 0), kLanes),
          [&](int lane) { return offset(channels.heads[first + lane], channels.columns[first + lane]); }};
    }
  }

  void load(int64_t first, int steps, Row* to) const {
    for (int vector = 0; vector < kTaskVectors; ++vector)
      lanes_[vector].load(first, steps, *to + vector, kTaskVectors);
  }
  void store(int64_t first, int steps, const Row* from) const {
    for (int vector = 0; vector < kTaskVectors; ++vector)
      lanes_[vector].store(first, steps, *from + vector, kTaskVectors);
  }

 private:
  Lanes lanes_[kTaskVectors];
};

class TaskChannels {
 protected:
  TaskChannels(const ScanProblem& problem, int64_t number, int group, int first_channel)
      : problem_(problem), number_(number), sequence_(problem.sequence(number)), group_(group) {
    channels_.count = lesser(problem.group_heads * problem.head_size - first_channel, kTaskChannels);
    int head = group * problem.group_heads + first_channel / problem.head_size,
        column = first_channel % problem.head_size;
    for (int channel = 0; channel < channels_.count; ++channel) {
      channels_.heads[channel] = head;
      channels_.columns[channel] = column;
      if (++column == problem.head_size) column = 0, ++head;
    }
  }

  ChannelLines token_lines(const Strided<4>& array) const {
    return {channels_, array, 1, [&](int head, int column) {
              return array.offset(sequence_.index, sequence_.first, head, column);
            }};
  }
  ChannelLines token_lines(const Strided<3>& array) const {
    return {channels_, array, 1,
            [&](int head, int) { return array.offset(sequence_.index, sequence_.first, head); }};
  }
  ChannelLines state_lines(const Strided<4>& states, int64_t row) const {
    return {channels_, states, 3, [&](int head, int column) { return states.offset(row, head, column); }};
  }

  bool is_reset(int64_t token) const { return problem_.reset_at(sequence_.index, sequence_.first + token); }

  void load_parameters(Row* rates, Row* skip, Row* bias) const {
    const auto &A = problem_.A, &D = problem_.D;
    ChannelLines(channels_, A, 1, [&](int head, int) {
      return A.offset(head);
    }).load(0, problem_.rule == Rule::by_entry ? problem_.state_size : 1, rates);
    ChannelLines(channels_, D, 1, [&](int head, int column) {
      return D.offset(head, column);
    }).load(0, 1, skip);
    ChannelLines(channels_, problem_.dt_bias, 0, [&](int head, int) {
      return problem_.dt_bias.offset(head);
    }).load(0, 1, bias);
  }

  void load_keys(const Strided<4>& array, int64_t token, float* to) const {
    const int size = problem_.state_size;
    copy_as_floats(array.data, array.dtype, array.offset(sequence_.index, sequence_.first + token, group_),
                   array.strides[3], size, to);
    if (!problem_.l2_norm) return;
    Floats squares{};
    for (int entry = 0; entry < size; entry += kLanes)
      squares = multiply_add(load_vector(to + entry), load_vector(to + entry), squares);
    const float factor = 1 / std::sqrt(sum_lanes(squares) + kNormEpsilon);
    for (int entry = 0; entry < size; entry += kLanes)
      store_vector(to + entry, load_vector(to + entry) * factor);
  }

  /// Calls `body(entry, first, second)`, which adds to two sums. Those are taken in runs, to round less.
  template <class Body>
  void sum_over_entries(Row& first, Row& second, Body body) const {
    constexpr int kRun = 16;
    for (int start = 0, size = problem_.state_size; start < size; start += kRun) {
      Row own_first = {}, own_second = {};
      for (int entry = start, end = lesser(start + kRun, size); entry < end; ++entry)
        body(entry, own_first, own_second);
      for (int i = 0; i < kTaskVectors; ++i) first[i] += own_first[i], second[i] += own_second[i];
    }
  }

  /// sums = S key
  void dot(const Row* state, const float* key, Row& sums) const {
    Row unused = {};
    std::fill_n(sums, kTaskVectors, Floats{});
    sum_over_entries(sums, unused, [&](int entry, Row& run, Row&) {
      for (int i = 0; i < kTaskVectors; ++i)
        run[i] = multiply_add(state[entry][i], broadcast(key[entry]), run[i]);
    });
  }

  const ScanProblem& problem_;
  int64_t number_;
  ScanSequence sequence_;
  int group_;
  ChannelLines::Channels channels_;
};

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::scan
