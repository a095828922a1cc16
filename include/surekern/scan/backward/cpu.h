// The scans' gradients on the CPU: see problem.h.
//
// A task walks forward and keeps the state before each run of tokens. Then it takes the runs from last to
// first: it finds the states within one again, and walks back through them.
#pragma once

#include <cfloat>
#include <new>

#include "surekern/cpu/part_sums.h"
#include "surekern/scan/backward/args.h"
#include "surekern/scan/backward/sums.h"
#include "surekern/scan/task_channels.h"

namespace surekern::detail::scan {
inline namespace SUREKERN_ISA {

inline constexpr int kRecomputedTokens = 32;

template <Rule kRule>
class GradientTask : TaskChannels {
 public:
  using ForRun = Row[kRecomputedTokens];

  /// It is followed by states: those within a run, and then one before each run.
  struct Scratch {
    Row change[kMostSize], rates[kMostSize], rate_sums[kMostSize];
    /// `extras` are the gates, or beta. Each input is replaced by its gradient.
    ForRun values, steps, extras, changes;
    ForRun slopes, errors, outputs;
    Row bias[1], skip[1];
    float q[kRecomputedTokens][kMostSize], k[kRecomputedTokens][kMostSize];
  };

  static int64_t scratch_floats(const ScanProblem& problem, int64_t longest) {
    const int64_t states = kRecomputedTokens + 1 + ceil_div<int64_t>(longest, kRecomputedTokens);
    return int64_t{sizeof(Scratch) / sizeof(float)} + states * problem.state_size * kTaskChannels;
  }

  GradientTask(const GradientProblem& problem, const Shares& shares, int64_t number, int group,
               int first_channel, Scratch& scratch)
      : TaskChannels(problem, number, group, first_channel),
        gradients_(problem),
        shares_(shares),
        own_(scratch),
        size_(problem.state_size) {}

  /// Its shares of q and k start that part, or are added to it.
  void run(int part, bool starts_part) {
    if (sequence_.is_blank) return;
    part_ = part, starts_part_ = starts_part;
    if constexpr (kRule != Rule::delta) start_parameters();
    const int64_t runs = ceil_div<int64_t>(sequence_.length, kRecomputedTokens);
    if (runs > 0) load_state(sequence_.reads_state ? problem_.state : Strided<4>{}, sequence_.row, before(0));
    for (int64_t run = 0; run + 1 < runs; ++run) {
      load_inputs(run);
      for (int token = 0; token < count_; ++token) advance(token, before(run + (token > 0)), before(run + 1));
    }
    load_state(problem_.state_out, sequence_.row_out, own_.change);
    for (int64_t run = runs - 1; run >= 0; --run) walk_back(run);
    state_lines(shares_.entering, number_).store(0, size_, own_.change);
    if constexpr (kRule != Rule::delta) {
      state_lines(shares_.A.shares, number_).store(0, kRule == Rule::by_entry ? size_ : 1, own_.rate_sums);
      state_lines(shares_.D.shares, number_).store(0, 1, &skip_sums_);
      state_lines(shares_.bias.shares, number_).store(0, 1, &bias_sums_);
    }
  }

 private:
  using Math = VectorMath;

  /// After so many tokens of the current run.
  Row* within(int tokens) const { return reinterpret_cast<Row*>(&own_ + 1) + tokens * size_; }
  Row* before(int64_t run) const { return within(kRecomputedTokens + 1) + run * size_; }

  /// Lanes past the last channel may hold copies, which must not reach a sum over the lanes.
  void clear_unused_lanes(Row* rows, int count) const {
    for (int i = 0; i < kTaskVectors && channels_.count < kTaskChannels; ++i) {
      const Ints is_used = lane_numbers() + i * kLanes < channels_.count;
      for (int row = 0; row < count; ++row) rows[row][i] = is_used ? rows[row][i] : Floats{};
    }
  }

  void load_state(const Strided<4>& states, int64_t row, Row* to) const {
    state_lines(states, states ? row : 0).load(0, size_, to);
    clear_unused_lanes(to, size_);
  }

  void start_parameters() {
    load_parameters(own_.rates, own_.skip, own_.bias);
    for (int entry = 0; entry < (kRule == Rule::by_entry ? size_ : 1); ++entry) {
      for (int i = 0; i < kTaskVectors; ++i) {
        // Finite, so that a decay of 0 passes on 0.
        own_.rates[entry][i] = maximum(broadcast(-FLT_MAX), own_.rates[entry][i]);
        own_.rate_sums[entry][i] = Floats{};
      }
    }
  }

  void load_inputs(int64_t run) {
    first_ = run * kRecomputedTokens;
    count_ = int(lesser<int64_t>(sequence_.length - first_, kRecomputedTokens));
    token_lines(problem_.v).load(first_, count_, own_.values);
    clear_unused_lanes(own_.values, count_);
    token_lines(problem_.step).load(first_, count_, own_.steps);
    if constexpr (kRule == Rule::delta) token_lines(problem_.beta).load(first_, count_, own_.extras);
    for (int token = 0; token < count_; ++token) {
      load_keys(problem_.k, first_ + token, own_.k[token]);
      for (int i = 0; kRule != Rule::delta && i < kTaskVectors; ++i) {
        const auto step = SlopedStep<Floats>::of<Math>(problem_, own_.steps[token][i] + own_.bias[0][i]);
        own_.steps[token][i] = step.size;
        own_.slopes[token][i] = step.slope;
      }
    }
  }

  Decay<Floats> decay_of(int token, int entry, int i) const {
    if (kRule == Rule::selective && is_reset(first_ + token))
      return Decay<Floats>::of<Math>(broadcast(-kInfinity));
    const Floats step = own_.steps[token][i];
    return Decay<Floats>::of<Math>(kRule == Rule::delta ? step : step * own_.rates[entry][i]);
  }

  /// u
  Floats added_by(int token, int i) const {
    return kRule == Rule::delta ? own_.extras[token][i] * own_.errors[token][i]
                                : own_.steps[token][i] * own_.values[token][i];
  }

  void advance(int token, const Row* from, Row* to) const {
    Row recalled, added;
    Decay<Floats> decays[kTaskVectors];
    if constexpr (kRule == Rule::delta) dot(from, own_.k[token], recalled);
    for (int i = 0; i < kTaskVectors; ++i) {
      decays[i] = decay_of(token, 0, i);
      if constexpr (kRule == Rule::delta)
        own_.errors[token][i] = own_.values[token][i] - decays[i].times<Math>(recalled[i]);
      added[i] = added_by(token, i);
    }
    for (int entry = 0, size = size_; entry < size; ++entry) {
      const Floats k = broadcast(own_.k[token][entry]);
      for (int i = 0; i < kTaskVectors; ++i) {
        if constexpr (kRule == Rule::by_entry) decays[i] = decay_of(token, entry, i);
        to[entry][i] = decays[i].apply<Math>(from[entry][i], added[i] * k);
      }
    }
  }

  void walk_back(int64_t run) {
    load_inputs(run);
    token_lines(gradients_.grad_out).load(first_, count_, own_.changes);
    clear_unused_lanes(own_.changes, count_);
    if (problem_.gate) token_lines(problem_.gate).load(first_, count_, own_.extras);
    std::memcpy(within(0), before(run), sizeof(Row) * size_);
    for (int token = 0; token < count_; ++token) {
      load_keys(problem_.q, first_ + token, own_.q[token]);
      advance(token, within(token), within(token + 1));
      if (problem_.gate) dot(within(token + 1), own_.q[token], own_.outputs[token]);
    }
    for (int token = count_ - 1; token >= 0; --token) step_back(token);
    token_lines(problem_.out).store(first_, count_, own_.values);
    token_lines(shares_.steps).store(first_, count_, own_.steps);
    token_lines(kRule == Rule::delta ? shares_.betas : gradients_.grad_gate)
        .store(first_, count_, own_.extras);
  }

  /// Returns dy, and leaves the gate's gradient.
  Floats through_gate(int token, int i) const {
    const Floats change = own_.changes[token][i];
    if constexpr (kRule == Rule::delta) return change * problem_.scale;
    if (!problem_.gate) return change;
    Floats &gate = own_.extras[token][i], y = own_.outputs[token][i];
    if (problem_.D) y = multiply_add(own_.skip[0][i], own_.values[token][i], y);
    const Floats factor = silu(gate);
    gate = change * y * silu_slope(gate);
    return change * factor;
  }

  void step_back(int token) {
    Row dy, du = {}, unused = {}, through_decay = {};
    for (int i = 0; i < kTaskVectors; ++i) dy[i] = through_gate(token, i);
    sum_over_entries(du, unused, [&](int entry, Row& run, Row&) {
      const Floats q = broadcast(own_.q[token][entry]), k = broadcast(own_.k[token][entry]);
      for (int i = 0; i < kTaskVectors; ++i) {
        own_.change[entry][i] = multiply_add(dy[i], q, own_.change[entry][i]);
        run[i] = multiply_add(own_.change[entry][i], k, run[i]);
      }
    });
    pass_state_back(token, dy, du, through_decay);
    for (int i = 0; i < kTaskVectors; ++i) {
      Floats &value = own_.values[token][i], &step = own_.steps[token][i], &beta = own_.extras[token][i];
      if constexpr (kRule == Rule::delta) {
        value = beta * du[i];
        beta = own_.errors[token][i] * du[i];
        step = through_decay[i];
      } else {
        if constexpr (kRule == Rule::selective) {
          own_.rate_sums[0][i] = multiply_add(through_decay[i], step, own_.rate_sums[0][i]);
          through_decay[i] *= own_.rates[0][i];
        }
        const Floats dt = multiply_add(value, du[i], through_decay[i]) * own_.slopes[token][i];
        skip_sums_[i] = multiply_add(dy[i], value, skip_sums_[i]);
        bias_sums_[i] += dt;
        value = multiply_add(own_.skip[0][i], dy[i], step * du[i]);
        step = dt;
      }
    }
  }

  /// Also finds the token's shares of q and k. `through_decay` is d log(decay), or by entry its sum times A.
  void pass_state_back(int token, const Row& dy, const Row& du, Row& through_decay) const {
    const Row *old_state = within(token), *new_state = within(token + 1);
    Row added, taken;
    Decay<Floats> decays[kTaskVectors];
    for (int i = 0; i < kTaskVectors; ++i) {
      added[i] = added_by(token, i);
      taken[i] = kRule == Rule::delta ? -own_.extras[token][i] * du[i] : Floats{};
      decays[i] = decay_of(token, 0, i);
    }
    float* const shares = shares_.keys_at(
        gradients_, sequence_.index * problem_.length + sequence_.first + first_ + token, group_, part_);
    for_each_vector(size_, [&](int64_t first, int count) {
      Floats dq[kLanes], dk[kLanes];
      Row run = {};
      for (int place = 0; place < kLanes; ++place) {
        const int entry = int(first) + place;
        Floats of_q{}, of_k{};
        for (int i = 0; i < kTaskVectors && place < count; ++i) {
          Floats change = own_.change[entry][i];
          of_q = multiply_add(dy[i], new_state[entry][i], of_q);
          of_k = multiply_add(added[i], change, of_k);
          if constexpr (kRule == Rule::by_entry) decays[i] = decay_of(token, entry, i);
          if constexpr (kRule == Rule::delta) {
            of_k = multiply_add(taken[i], decays[i].times<Math>(old_state[entry][i]), of_k);
            change = multiply_add(taken[i], broadcast(own_.k[token][entry]), change);
          }
          change = own_.change[entry][i] = decays[i].times<Math>(change);
          if constexpr (kRule == Rule::by_entry) {
            const Floats term = change * old_state[entry][i];
            own_.rate_sums[entry][i] = multiply_add(term, own_.steps[token][i], own_.rate_sums[entry][i]);
            run[i] = multiply_add(term, own_.rates[entry][i], run[i]);
          } else {
            run[i] = multiply_add(change, old_state[entry][i], run[i]);
          }
        }
        dq[place] = of_q, dk[place] = of_k;
      }
      for (int i = 0; i < kTaskVectors; ++i) through_decay[i] += run[i];
      add_share({shares, 1}, first, count, sum_rows(dq));
      add_share({shares + size_, 1}, first, count, sum_rows(dk));
    });
  }

  void add_share(Line<float> to, int64_t first, int count, Floats share) const {
    to.store(first, count, starts_part_ ? share : share + Line<const float>{to.data, 1}.load(first, count));
  }

  const GradientProblem& gradients_;
  const Shares& shares_;
  Scratch& own_;
  const int size_;
  int part_ = 0;
  bool starts_part_ = false;
  /// The current run's tokens.
  int64_t first_ = 0;
  int count_ = 0;
  Row skip_sums_ = {}, bias_sums_ = {};
};

template <Rule kRule>
Status find_shares(const GradientProblem& problem, const Shares& shares, int tiles, Cpu cpu) {
  using Task = GradientTask<kRule>;
  int64_t longest = problem.packing ? 0 : problem.length;
  for (int64_t number = 0; problem.packing && number < problem.sequences; ++number)
    longest = greater(longest, problem.sequence(number).length);
  const int parts = shares.key_parts;
  const Tasks tasks{problem.sequences * problem.groups * parts,
                    (lesser<int64_t>(longest, 1 << 20) + 2) * kTaskChannels * problem.state_size,
                    Task::scratch_floats(problem, longest)};
  return parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
    const int part = int(task % parts), group = int(task / parts % problem.groups);
    const int first = int(int64_t{tiles} * part / parts), end = int(int64_t{tiles} * (part + 1) / parts);
    for (int tile = first; tile < end; ++tile) {
      Task(problem, shares, task / parts / problem.groups, group, tile * kTaskChannels,
           *new (scratch) typename Task::Scratch)
          .run(part, tile == first);
    }
  });
}

inline Status add_shares(const GradientProblem& problem, const Shares& shares, Cpu cpu) {
  const int64_t cost = problem.group_channels() + int64_t{2} * problem.state_size * (shares.key_parts + 1);
  SUREKERN_TRY(parallel_for(cpu, {problem.tokens() * problem.groups, cost}, [&](int64_t task, float*) {
    TokenSums<1>(problem, task / problem.groups, int(task % problem.groups), 0).finish(shares, [](float sum) {
      return sum;
    });
  }));
  for (const ParameterShares* each : {&shares.A, &shares.D, &shares.bias})
    SUREKERN_TRY(add_parts(each->sums, cpu));
  if (!problem.gathers_states()) return {};
  if (problem.readers) problem.readers.link(problem);
  const Tasks heads{problem.slots.rows * problem.heads, int64_t{4} * problem.head_size * problem.state_size};
  return parallel_for(cpu, heads, [&](int64_t task, float*) {
    for (int column = 0; column < problem.head_size; ++column) {
      for (int entry = 0; entry < problem.state_size; ++entry)
        gather_state(problem, shares, task / problem.heads, int(task % problem.heads), column, entry);
    }
  });
}

template <class T, class Args, class Forward>
Status scan_backward(const Args& args, BackwardFunction<Forward> function, Cpu cpu) {
  return if_accepted(args, function, cpu, [&]() -> Status {
    // Enough for many threads, whose number must not decide the order of a sum.
    constexpr int64_t kFewestTasks = 32;
    GradientProblem problem = describe_gradients(args);
    const int tiles = ceil_div(problem.group_channels(), kTaskChannels);
    const int64_t wanted_parts = ceil_div(kFewestTasks, greater<int64_t>(problem.batch * problem.groups, 1));
    const ShareCounts counts{problem.sequences, int(lesser<int64_t>(tiles, wanted_parts)), true, false};
    Arena counter;
    const size_t cleared_bytes = Shares(counter, problem, counts).parameter_bytes;
    FloatBuffer memory;
    SUREKERN_TRY(memory.allocate(int64_t(counter.bytes() / sizeof(float))));
    std::fill_n(memory.data(), cleared_bytes / sizeof(float), 0.0f);
    Arena arena(memory.data());
    const Shares shares(arena, problem, counts);
    SUREKERN_TRY(dispatch_rule(problem, function.forward, [&](auto rule) {
      return find_shares<decltype(rule)::value>(problem, shares, tiles, cpu);
    }));
    return add_shares(problem, shares, cpu);
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::scan
