// Sampling on the CPU: the passes of filters.h and tasks.h in vector code, one thread a row.
#pragma once

#include <algorithm>

#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"
#include "surekern/topp/tasks.h"

namespace surekern::detail::topp {
inline namespace SUREKERN_ISA {

class CpuRow {
 public:
  Ranking ranking;
  int32_t vocabulary;

  static int64_t scratch_floats(int64_t vocabulary) {
    return round_up<int64_t>(vocabulary, kLanes) + 2 * ceil_div<int64_t>(vocabulary, kBlock);
  }

  /// Copies the row into `scratch` as floats, padded to whole vectors with -inf.
  template <class T>
  CpuRow(Line<const T> logits, int32_t size, float temperature, float* scratch)
      : vocabulary(size),
        padded_(round_up(size, kLanes)),
        logits_(scratch),
        block_masses_(scratch + padded_) {
    Floats highest = broadcast(-kInfinity);
    Ints has_nan{};
    for_each_vector(size, [&](int64_t first, int count) {
      const Floats values = first_lanes(logits.load(first, count), count, -kInfinity);
      highest = maximum(values, highest);
      has_nan |= values != values;
      store_vector(scratch + first, values);
    });
    float row_highest = any(has_nan) ? kNaN : -kInfinity;
    for (int lane = 0; lane < kLanes; ++lane) row_highest = greater(row_highest, highest[lane]);
    ranking = Ranking(row_highest, temperature, bits_for(size));
  }

  bool is_leader() const { return true; }
  float logit_at(int32_t id) const { return logits_[id]; }

  template <class Discount>
  Mass weight_at(int32_t id, Discount discount) const {
    const Weights weights = weights_at(id - id % kLanes, kKeepAll, discount);
    return join(weights.high[id % kLanes], weights.low[id % kLanes]);
  }

  uint32_t tokens_above(int32_t token) const {
    const float logit = logits_[token];
    Ints count{};
    for (int32_t first = 0; first < padded_; first += kLanes) {
      const Floats logits = load_vector(logits_ + first);
      count -= (logits > logit) | ((logits == logit) & (first + lane_numbers() < token));
    }
    return uint32_t(sum_lanes(count));
  }

  Outcome filter(const RowSettings& settings, bool draws, bool needs_kept) {
    return apply_filters(*this, settings, draws, needs_kept);
  }

  template <class Visit>
  void for_each_highest(uint32_t count, Visit visit) const {
    const Depth cut = cut_by_count(count);
    const float lowest = ranking.lowest_logit(cut);
    Depth depths[kMostTopLogprobs];
    uint32_t listed = 0;
    for (int32_t first = 0; first < padded_; first += kLanes) {
      if (!any(load_vector(logits_ + first) >= lowest)) continue;
      for (int32_t id = first; id < first + kLanes && listed < count; ++id) {
        if (const Depth depth = ranking.depth(logits_[id], id); depth < cut) depths[listed++] = depth;
      }
    }
    std::sort(depths, depths + listed);
    for (uint32_t place = 0; place < listed; ++place) visit(place, depths[place]);
  }

  void write_probabilities(float* out, int64_t stride, Depth cut, float scale) const {
    for_each_vector(vocabulary, [&](int64_t first, int count) {
      Line<float>{out, stride}.store(first, count, kept_probabilities(int32_t(first), cut) * scale);
    });
  }

  template <class Discount = NoDiscount>
  Mass weigh(Depth cut, Discount discount = {}) {
    cut_ = cut;
    const float lowest = ranking.lowest_logit(cut);
    Mass total = 0;
    for (int32_t block = 0; block < padded_; block += kBlock) {
      Weights sums{};
      for (int32_t first = block; first < lesser(block + kBlock, padded_); first += kLanes) {
        if (cut != kKeepAll && !any(load_vector(logits_ + first) >= lowest)) continue;
        const Weights weights = weights_at(first, cut, discount);
        sums.high += weights.high;
        sums.low += weights.low;
      }
      const Mass mass = join(sum_lanes(sums.high), sum_lanes(sums.low));
      std::memcpy(block_masses_ + block / kBlock * 2, &mass, sizeof mass);
      total += mass;
    }
    return total;
  }

  template <class Discount = NoDiscount>
  Depth pick(Mass position, Discount discount = {}) const {
    int32_t first = 0;
    for (Mass mass;; first += kBlock, position -= mass) {
      std::memcpy(&mass, block_masses_ + first / kBlock * 2, sizeof mass);
      if (position < mass) break;
    }
    for (;; first += kLanes) {
      const Weights weights = weights_at(first, cut_, discount);
      for (int lane = 0; lane < kLanes; ++lane) {
        const Mass weight = join(weights.high[lane], weights.low[lane]);
        if (position < weight) return ranking.depth(logits_[first + lane], first + lane);
        position -= weight;
      }
    }
  }

  Depth top_token() const {
    int32_t id = 0;
    while (!any(load_vector(logits_ + id) == ranking.highest)) id += kLanes;
    while (logits_[id] != ranking.highest) ++id;
    return Depth(id);
  }

  Depth cut_by_count(uint32_t count) const {
    return select_prefix(*this, false, count, ranking.likely_cut(), kKeepAll);
  }

  Depth cut_by_mass(Mass mass, Depth limit) const {
    return select_prefix(*this, true, mass, lesser(ranking.likely_cut(), limit), limit);
  }

  Bin find_bin(const BinQuery& query) const {
    uint32_t counts[kBins] = {};
    Mass masses[kBins] = {};
    const float lowest = ranking.lowest_logit(query.last), highest = ranking.lowest_logit(query.first);
    for (int32_t first = 0; first < padded_; first += kLanes) {
      const Floats logits = load_vector(logits_ + first);
      if (!any((logits >= lowest) & (logits <= highest))) continue;
      const Weights weights = query.by_mass ? weights_at(first, kKeepAll, NoDiscount{}) : Weights{};
      for (int lane = 0; lane < kLanes; ++lane) {
        const Depth depth = ranking.depth(logits[lane], first + lane);
        if (depth < query.first || depth > query.last) continue;
        const uint64_t bin = (depth - query.first) >> query.shift;
        ++counts[bin];
        masses[bin] += join(weights.high[lane], weights.low[lane]);
      }
    }
    uint64_t before = 0;
    for (uint32_t bin = 0; bin < kBins; ++bin) {
      const uint64_t through = before + (query.by_mass ? masses[bin] : counts[bin]);
      if (through >= query.target) return {bin, counts[bin], before};
      before = through;
    }
    return {};
  }

  /// Relative to the highest token's; 0 outside the cut.
  Floats kept_probabilities(int32_t first, Depth cut) const {
    const Floats logits = load_vector(logits_ + first);
    const Floats half_distance = multiply_add(logits, broadcast(0.5f), broadcast(-0.5f * ranking.highest));
    // Where +inf meets a highest logit of +inf, the minimum turns NaN into 0.
    const Floats probabilities = power_of_two(minimum(half_distance * ranking.exponent_scale, Floats{}));
    if (cut == kKeepAll) return probabilities;
    const Ints bits = Ints(logits);
    const Words below = uint32_t(ranking.highest_key) - Words(bits < 0 ? -(bits & 0x7fffffff) : bits);
    const Words ids = Words(first + lane_numbers());
    const Ints kept =
        (below < uint32_t(cut >> 32)) | ((below == uint32_t(cut >> 32)) & (ids < uint32_t(cut)));
    return kept ? probabilities : Floats{};
  }

 private:
  /// Weights are split so that 32-bit lanes can sum a block of them.
  static constexpr int kLowBits = 20;
  static constexpr int32_t kBlock = 1024;
  struct Weights {
    Ints high, low;
  };

  Weights fixed_point(Floats probabilities) const {
    constexpr float kLowUnit = 1 << kLowBits;
    const Floats scaled = probabilities * (ranking.unit / kLowUnit);
    const Floats whole = (scaled + kRoundingShift) - kRoundingShift;
    return {truncate(whole), truncate(((scaled - whole) * kLowUnit + kRoundingShift) - kRoundingShift)};
  }

  Weights weights_at(int32_t first, Depth cut, NoDiscount) const {
    return fixed_point(kept_probabilities(first, cut));
  }

  template <class T>
  Weights weights_at(int32_t first, Depth cut, const DraftDiscount<T>& draft) const {
    const Floats given =
        Line<const T>{draft.probs, draft.stride}.load(first, lesser(vocabulary - first, kLanes));
    const Floats drafted = minimum(maximum(given, Floats{}), broadcast(1));
    return fixed_point(
        maximum(multiply_add(drafted, broadcast(-draft.mass), kept_probabilities(first, cut)), Floats{}));
  }

  static Mass join(int32_t high, int32_t low) { return Mass((int64_t{high} << kLowBits) + low); }

  int32_t padded_;
  const float* logits_;
  float* block_masses_;  // of the last weighing, each in the room of two floats
  Depth cut_ = 0;
};

template <class Task, class Args>
Status for_each_row(const Args& args, Cpu cpu) {
  return run_checked(args, cpu, [cpu](const typename Task::Problem& problem, auto type) -> Status {
    using T = typename decltype(type)::type;
    const Tasks tasks{problem.rows.count, 4 * int64_t{problem.vocabulary} + 256,
                      CpuRow::scratch_floats(problem.vocabulary)};
    SUREKERN_TRY(parallel_for(cpu, tasks, [&](int64_t index, float* scratch) {
      const RowCall call = Task::call(problem, index, problem.rows.locate(index));
      if (Task::skips(call)) return;
      const Line<const T> logits{problem.template row<const T>(SamplingProblem::kLogits, call.offsets),
                                 problem.arrays[SamplingProblem::kLogits].strides[0]};
      // Padding is not read.
      CpuRow row(logits, call.settings.valid() ? problem.vocabulary : 0, call.settings.temperature, scratch);
      Task::finish(row, problem, call, row.ranking.highest > -kInfinity);
    }));
    if constexpr (std::is_same_v<Task, Verification>) {
      for (int64_t sequence = 0; sequence < problem.drafts.sequences; ++sequence)
        problem.drafts.close(sequence);
    }
    return {};
  });
}

inline Status store_setups(const SetupArgs& args, Cpu) {
  for (int64_t number = 0; number < args.slots.shape[0]; ++number) setup_of(args, number).store(args.state);
  return {};
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::topp
