// The scans on the CPU, a token at a time. No sum crosses lanes.
#pragma once

#include <new>

#include "surekern/cpu/parallel.h"
#include "surekern/scan/args.h"
#include "surekern/scan/task_channels.h"

namespace surekern::detail::scan {
inline namespace SUREKERN_ISA {

inline constexpr int kRunTokens = 16;

template <Rule kRule>
class CpuTask : TaskChannels {
 public:
  struct Scratch {
    Row state[kMostSize], rates[kMostSize];
    /// `extras` are the gates, or beta.
    Row values[kRunTokens], steps[kRunTokens], extras[kRunTokens], outputs[kRunTokens];
    Row bias[1], skip[1];
    float q[kRunTokens][kMostSize], k[kRunTokens][kMostSize];
  };

  CpuTask(const ScanProblem& problem, int64_t number, int group, int first_channel, Scratch& scratch)
      : TaskChannels(problem, number, group, first_channel), own_(scratch) {}

  void run() {
    if (sequence_.is_blank) return fill_outputs();
    if (sequence_.reads_state) prefetch_state();
    state_lines(sequence_.reads_state ? problem_.state : Strided<4>{}, sequence_.row)
        .load(0, problem_.state_size, own_.state);
    if (sequence_.length > 0) scan_tokens();
    if (!problem_.step_slots) store_state(sequence_.row_out);
  }

 private:
  void store_state(int64_t row) const {
    if (row >= 0) state_lines(problem_.state_out, row).store(0, problem_.state_size, own_.state);
  }

  void fill_outputs() const {
    for (Row& row : own_.outputs) std::fill_n(row, kTaskVectors, broadcast(sequence_.blank));
    const ChannelLines out = token_lines(problem_.out);
    for (int64_t first = 0; first < sequence_.length; first += kRunTokens)
      out.store(first, int(lesser<int64_t>(sequence_.length - first, kRunTokens)), own_.outputs);
  }

  [[gnu::always_inline]] static void prefetch_run(const Strided<4>& array, int64_t first, int count) {
    const int64_t bytes = size_of(array.dtype);
    for (int at = 0; at < count * bytes; at += 64)
      prefetch(reinterpret_cast<uintptr_t>(array.data) + first * bytes + at);
  }

  /// In the order of memory, which the lanes do not follow.
  [[gnu::always_inline]] void prefetch_state() const {
    const Strided<4>& state = problem_.state;
    const bool is_across = state.strides[3] != 1;
    const int lines = is_across ? problem_.state_size : channels_.count,
              count = is_across ? channels_.count : problem_.state_size;
    for (int line = 0; line < lines; ++line) {
      const int channel = is_across ? 0 : line;
      prefetch_run(state,
                   state.offset(sequence_.row, channels_.heads[channel], channels_.columns[channel],
                                is_across ? line : 0),
                   count);
    }
  }

  /// A token's keys and values lie too far from the last one's for the processor to foresee them.
  [[gnu::always_inline]] void prefetch_token(int64_t token) const {
    const auto lines = [&](const Strided<4>& array, int head, int column,
                           int count) __attribute__((always_inline)) {
      if (array.strides[3] == 1)
        prefetch_run(array, array.offset(sequence_.index, sequence_.first + token, head, column), count);
    };
    lines(problem_.q, group_, 0, problem_.state_size);
    lines(problem_.k, group_, 0, problem_.state_size);
    lines(problem_.v, channels_.heads[0], channels_.columns[0], channels_.count);
    lines(problem_.out, channels_.heads[0], channels_.columns[0], channels_.count);
  }

  void scan_tokens() {
    if constexpr (kRule != Rule::delta) load_parameters(own_.rates, own_.skip, own_.bias);
    const ChannelLines v = token_lines(problem_.v), out = token_lines(problem_.out),
                       step = token_lines(problem_.step);
    const ChannelLines extra = kRule == Rule::delta ? token_lines(problem_.beta) : token_lines(problem_.gate);
    for (int64_t first = 0; first < sequence_.length; first += kRunTokens) {
      const int count = int(lesser<int64_t>(sequence_.length - first, kRunTokens));
      v.load(first, count, own_.values);
      step.load(first, count, own_.steps);
      extra.load(first, count, own_.extras);
      for (int token = 0; token < count; ++token) {
        load_keys(problem_.q, first + token, own_.q[token]);
        load_keys(problem_.k, first + token, own_.k[token]);
      }
      if constexpr (kRule == Rule::delta) dot(own_.state, own_.k[0], recalled_);
      for (int token = 0; token < count; ++token) {
        if (first + token + kRunTokens < sequence_.length) prefetch_token(first + token + kRunTokens);
        advance(token, lesser(token + 1, count - 1), is_reset(first + token));
        if (problem_.step_slots) store_state(problem_.step_slots.integer(number_, first + token));
      }
      out.store(first, count, own_.outputs);
    }
  }

  /// The delta rule finds the `next` token's s . k in the same pass over the state.
  void advance(int token, int next, bool resets) {
    Scratch& own = own_;
    Row steps, weights, sums = {}, recalled = {};
    Decay<Floats> decays[kTaskVectors];
    for (int i = 0; i < kTaskVectors; ++i) {
      if constexpr (kRule == Rule::delta) {
        decays[i] = Decay<Floats>::of<VectorMath>(own.steps[token][i]);
        weights[i] = own.extras[token][i] *
                     (own.values[token][i] - decays[i].apply<VectorMath>(recalled_[i], Floats{}));
      } else {
        steps[i] = step_size<VectorMath>(problem_, own.steps[token][i] + own.bias[0][i]);
        decays[i] =
            Decay<Floats>::of<VectorMath>(resets ? broadcast(-kInfinity) : steps[i] * own.rates[0][i]);
        weights[i] = steps[i] * own.values[token][i];
      }
    }
    sum_over_entries(sums, recalled, [&](int entry, Row& with_q, Row& with_k) {
      const Floats k = broadcast(own.k[token][entry]), q = broadcast(own.q[token][entry]),
                   next_k = broadcast(own.k[next][entry]);
      for (int i = 0; i < kTaskVectors; ++i) {
        if constexpr (kRule == Rule::by_entry)
          decays[i] = Decay<Floats>::of<VectorMath>(steps[i] * own.rates[entry][i]);
        const Floats state = own.state[entry][i] =
            decays[i].apply<VectorMath>(own.state[entry][i], weights[i] * k);
        with_q[i] = multiply_add(state, q, with_q[i]);
        if constexpr (kRule == Rule::delta) with_k[i] = multiply_add(state, next_k, with_k[i]);
      }
    });
    for (int i = 0; i < kTaskVectors; ++i) {
      if constexpr (kRule == Rule::delta) {
        recalled_[i] = recalled[i];
        sums[i] *= problem_.scale;
      } else {
        if (problem_.D) sums[i] = multiply_add(own.skip[0][i], own.values[token][i], sums[i]);
        if (problem_.gate) sums[i] *= silu(own.extras[token][i]);
      }
      own.outputs[token][i] = sums[i];
    }
  }

  Scratch& own_;
  Row recalled_;
};

template <Rule kRule>
Status scan_on_cpu(const ScanProblem& problem, Cpu cpu) {
  using Scratch = typename CpuTask<kRule>::Scratch;
  const int tiles = ceil_div(problem.group_heads * problem.head_size, kTaskChannels);
  const int64_t each = int64_t{problem.groups} * tiles, sequences = problem.sequence_count();
  const int64_t tokens =
      lesser<int64_t>(problem.batch * problem.length / greater<int64_t>(sequences, 1), 1 << 20);
  const Tasks tasks{sequences * each, (tokens + 2) * kTaskChannels * problem.state_size / 2,
                    sizeof(Scratch) / sizeof(float)};
  return parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
    const int64_t place = task % each;
    CpuTask<kRule>(problem, task / each, int(place / tiles), int(place % tiles) * kTaskChannels,
                   *new (scratch) Scratch)
        .run();
  });
}

template <class T, class Args, class Which>
Status scan(const Args& args, Which function, Cpu cpu) {
  return run_checked(args, function, cpu, [&](const ScanProblem& problem, void*) {
    return dispatch_rule(problem, function,
                         [&](auto rule) { return scan_on_cpu<decltype(rule)::value>(problem, cpu); });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::scan
