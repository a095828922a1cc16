// Sampling on the CPU: the passes of filters.h in vector code, one thread a row.
#pragma once

#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"
#include "surekern/topp/filters.h"
#include "surekern/topp/sampler.h"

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

  Mass weigh(Depth cut) {
    cut_ = cut;
    const float lowest = ranking.lowest_logit(cut);
    Mass total = 0;
    for (int32_t block = 0; block < padded_; block += kBlock) {
      Weights sums{};
      for (int32_t first = block; first < lesser(block + kBlock, padded_); first += kLanes) {
        if (cut != kKeepAll && !any(load_vector(logits_ + first) >= lowest)) continue;
        const Weights weights = fixed_point(kept_probabilities(first, cut));
        sums.high += weights.high;
        sums.low += weights.low;
      }
      const Mass mass = join(sum_lanes(sums.high), sum_lanes(sums.low));
      std::memcpy(block_masses_ + block / kBlock * 2, &mass, sizeof mass);
      total += mass;
    }
    return total;
  }

  Depth pick(Mass position) const {
    int32_t first = 0;
    for (Mass mass;; first += kBlock, position -= mass) {
      std::memcpy(&mass, block_masses_ + first / kBlock * 2, sizeof mass);
      if (position < mass) break;
    }
    for (;; first += kLanes) {
      const Weights weights = fixed_point(kept_probabilities(first, cut_));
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
      const Weights weights = query.by_mass ? fixed_point(kept_probabilities(first, kKeepAll)) : Weights{};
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

  static Mass join(int32_t high, int32_t low) { return Mass((int64_t{high} << kLowBits) + low); }

  int32_t padded_;
  const float* logits_;
  float* block_masses_;  // of the last weighing, each in the room of two floats
  Depth cut_ = 0;
};

template <bool kDraws, class Args>
Status sample_rows(const Args& args, Cpu cpu) {
  return run_checked(args, cpu, [cpu](const SamplingProblem& problem, auto type) {
    using T = typename decltype(type)::type;
    const Tasks tasks{problem.rows.count, 4 * int64_t{problem.vocabulary} + 256,
                      CpuRow::scratch_floats(problem.vocabulary)};
    return parallel_for(cpu, tasks, [&](int64_t index, float* scratch) {
      const auto offsets = problem.rows.locate(index);
      const RowSettings settings = problem.settings(index, offsets);
      if (!settings.valid()) return problem.store(offsets, settings, {});  // a sampler's padding
      const Line<const T> logits{problem.row<const T>(SamplingProblem::kLogits, offsets),
                                 problem.arrays[SamplingProblem::kLogits].strides[0]};
      CpuRow row(logits, problem.vocabulary, settings.temperature, scratch);
      const bool has_token = row.ranking.highest > -kInfinity;
      const Outcome outcome =
          has_token ? apply_filters(row, settings, kDraws, !kDraws || problem.needs_kept_mass()) : Outcome{};
      if constexpr (kDraws) {
        problem.store(offsets, settings, has_token ? finish_draw(row, problem, settings, outcome) : Draw{});
      } else {
        const float scale = has_token ? row.ranking.unit / float(outcome.mass) : kNaN;
        const Line<float> out{problem.row<float>(SamplingProblem::kOut, offsets),
                              problem.arrays[SamplingProblem::kOut].strides[0]};
        for_each_vector(problem.vocabulary, [&](int64_t first, int count) {
          out.store(first, count, row.kept_probabilities(int32_t(first), outcome.cut) * scale);
        });
      }
    });
  });
}

inline Status store_setups(const SetupArgs& args, Cpu) {
  for (int64_t number = 0; number < args.slots.shape[0]; ++number) setup_of(args, number).store(args.state);
  return {};
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::topp
