// The passes of filters.h and tasks.h on a GPU, for a block or a cluster.
//
// The mass of the whole row comes from the segments' summaries, without a second read. It is within 1e-6 of
// the sum of the tokens' weights, and the same in any batch. Any smaller mass is that sum exactly.
#pragma once

#include "surekern/topp/shortlist.cuh"

namespace surekern::detail::topp {

struct Bins {
  uint32_t counts[kBins];
  /// In two words, because shared memory has no 64-bit atomic addition of its own.
  uint32_t masses_low[kBins], masses_high[kBins];
};

struct SamplingShared {
  ExchangeShared exchange;
  /// Passes alternate between the two, as the exchanges do.
  Bins bins[2];
  Shortlist::Header shortlist;
};

template <class T>
class GpuRow {
 public:
  Ranking ranking;
  int32_t vocabulary;
  Exchange exchange;

  SUREKERN_DEVICE GpuRow(const SamplingProblem& problem, const SamplingPlan& plan, const T* logits,
                         SamplingShared& shared, uint64_t* memory)
      : vocabulary(problem.vocabulary),
        exchange(plan.blocks_per_row, shared.exchange),
        column_(problem, plan, logits, exchange.cluster.rank, memory),
        plan_(plan),
        shared_(shared) {}

  SUREKERN_DEVICE void start_reading() const { column_.start_reading(); }

  /// The first pass. It also counts the tokens that rank above `token`, if it `kRanks`.
  template <bool kRanks>
  SUREKERN_DEVICE void read(float temperature, int32_t token) {
    const Cut edge(kRanks ? logit_at(token) : 0.0f, token);
    const float highest =
        column_.summarise(Ranking::exponent_scale_for(temperature), [&](float logit, int32_t id) {
          if (kRanks) above_ += edge.keeps(logit, id);
        });
    column_highest_ = exchange.down_column(highest, -kInfinity, max_or_nan);
  }

  /// After `read`. NaN if the row holds one.
  SUREKERN_DEVICE float highest() { return exchange.extreme(column_highest_, max_or_nan); }

  SUREKERN_DEVICE bool is_leader() const { return exchange.cluster.rank == 0 && threadIdx.x == 0; }
  SUREKERN_DEVICE float logit_at(int32_t id) const { return column_.logit_at(id); }

  template <class Discount>
  SUREKERN_DEVICE Mass weight_at(int32_t id, Discount discount) const {
    return weight_of(logit_at(id), id, ranking, discount);
  }

  /// Of the token that `read` was given.
  SUREKERN_DEVICE uint32_t tokens_above(int32_t) {
    const auto add = [](uint32_t a, uint32_t b) { return a + b; };
    return uint32_t(exchange.prefix(exchange.down_column(above_, 0u, add)).total);
  }

  SUREKERN_DEVICE Outcome filter(const RowSettings& settings, bool draws, bool needs_kept) {
    Outcome outcome{};
    if (!apply_to_shortlist(settings, outcome)) outcome = apply_filters(*this, settings, draws, needs_kept);
    return outcome;
  }

  /// One thread calls `visit(place, depth)` for each of the highest `count` tokens.
  template <class Visit>
  SUREKERN_DEVICE void for_each_highest(uint32_t count, Visit visit) {
    uint32_t listed = 0;
    // The first try may find more tokens than threads. Selection then finds the very cut.
    for (bool selects = count > kMostShortlistK;; selects = true) {
      const Cut edge =
          selects ? Cut(ranking, cut_by_count(count)) : Cut(logit_reached_by_columns(count), INT32_MAX);
      column_.forget_kept();
      if (threadIdx.x == 0) shared_.shortlist.count = 0;
      __syncthreads();  // the list is empty
      Shortlist list(ranking, column_.spare_array(0));
      const auto keeps = [edge](float logit, int32_t id) { return edge.keeps(logit, id); };
      if (list.gather(column_, exchange, edge.logit, keeps, shared_.shortlist, true) || selects) {
        listed = lesser(list.count(), count);
        if (exchange.cluster.rank == 0 && threadIdx.x < listed) visit(threadIdx.x, list[threadIdx.x]);
        break;
      }
      exchange.cluster.sync();  // no block reads this one's list any more
    }
    if (listed == count || exchange.cluster.rank > 0) return;
    // The rest are -inf, and enough of those are among the first `count` ids.
    const bool is_masked = threadIdx.x < count && logit_at(threadIdx.x) == -kInfinity;
    const uint32_t place = listed + uint32_t(exchange.prefix(is_masked).before);
    if (is_masked && place < count) visit(place, ranking.depth(-kInfinity, threadIdx.x));
  }

  SUREKERN_DEVICE Depth top_token() {
    int32_t first = INT32_MAX;
    column_.for_each_token(ranking.highest, [&](float, int32_t id) { first = lesser(first, id); });
    return Depth(exchange.extreme(exchange.down_column(first, INT32_MAX, lesser<int32_t>), lesser<int32_t>));
  }

  template <class Discount = NoDiscount>
  SUREKERN_DEVICE Mass weigh(Depth cut, Discount discount = {}) {
    cut_ = cut;
    column_.read_beside(discount);
    Mass own = 0;
    if (std::is_same_v<Discount, NoDiscount> && cut == kKeepAll) {
      own = summarised_mass();
    } else {
      const Cut edge(ranking, cut);
      column_.template for_each_token<true>(edge.logit, [&](float logit, int32_t id) {
        own += weight_of(edge.keeps(logit, id) ? logit : -kInfinity, id, ranking, discount);
      });
    }
    column_mass_ = exchange.down_column(own, Mass{0}, [](Mass a, Mass b) { return a + b; });
    const Exchange::Prefix prefix = exchange.prefix(column_mass_);
    mass_before_ = prefix.before;
    return prefix.total;
  }

  /// Finds the column, which every block then reads again, a token a thread.
  template <class Discount = NoDiscount>
  SUREKERN_DEVICE Depth pick(Mass position, Discount discount = {}) {
    struct Choice {
      Mass position, mass;
      uint32_t column;
    };
    // Unsigned, so a position before this column wraps and fails the test too.
    position -= mass_before_;
    const Choice choice =
        exchange.broadcast(position < column_mass_, Choice{position, column_mass_, threadIdx.x});

    const int places = plan_.rounds * plan_.sheets_per_round * kSheetRun;
    const Cut edge(ranking, cut_);
    Depth last = 0;
    // Stops at the token that brings the sum past `limit`.
    const auto weigh_own = [&](Mass limit) {
      Mass sum = 0;
#pragma unroll 1
      for (int place = threadIdx.x; place < places && sum <= limit; place += kSamplingThreads) {
        const int32_t id = column_.id_in(choice.column, place);
        const float logit = column_.logit_at(id);
        last = ranking.depth(logit, id);
        if (edge.keeps(logit, id)) sum += weight_of(logit, id, ranking, discount);
      }
      return sum;
    };
    const Mass own = weigh_own(~Mass{0});
    const Exchange::Prefix prefix = exchange.prefix(own);
    position = choice.position;
    if (prefix.total != choice.mass) {  // that came from the summaries
      const double share = double(position) * quotient(double(prefix.total), double(choice.mass));
      position = lesser(Mass(share), prefix.total - 1);
    }
    position -= prefix.before;
    if (position < own && places > kSamplingThreads) weigh_own(position);
    return exchange.broadcast(position < own, last);
  }

  /// Guesses how low the cut lies, and keeps the tokens above that in shared memory.
  SUREKERN_DEVICE Depth cut_by_count(uint32_t count) {
    // If the tokens lie at random, this share of the segments holds a quarter more than `count` of them.
    const float segments = float(vocabulary) / float(plan_.sheets_per_round * kSheetRun);
    const float share = 1 - __expf(-__fdividef(1.25f * float(count) + 64, segments));
    const float lowest = logit_reached_by(
        0,
        [&](auto add) {
#pragma unroll 1
          for (int number = 0; number < plan_.rounds_per_block; ++number)
            add(column_.segment(number).highest);
        },
        share);
    const float common = exchange.down_column(lowest, -kInfinity, greater<float>);
    column_.keep_from(common);
    return select_prefix(*this, false, count, ranking.cut_below(common), kKeepAll);
  }

  SUREKERN_DEVICE Depth cut_by_mass(Mass mass, Depth limit) {
    return select_prefix(*this, true, mass, lesser(ranking.likely_cut(), limit), limit);
  }

  SUREKERN_DEVICE Bin find_bin(const BinQuery& query) {
    const int own_bin = threadIdx.x;
    Bins& bins = shared_.bins[bin_set_ ^= 1];
    bins.counts[own_bin] = bins.masses_low[own_bin] = bins.masses_high[own_bin] = 0;
    __syncthreads();  // the bins are empty
    fill_bins(bins, query);
    exchange.cluster.sync();  // every block's bins are full

    uint32_t count = 0;
    Mass mass = 0;
#pragma unroll 4
    for (int block = 0; block < exchange.cluster.blocks; ++block) {
      const auto theirs = [&](const uint32_t* words) { return exchange.cluster.read(block, words[own_bin]); };
      count += theirs(bins.counts);
      if (query.by_mass) mass += Mass{theirs(bins.masses_high)} << 32 | theirs(bins.masses_low);
    }
    const uint64_t measure = query.by_mass ? mass : count;
    const Exchange::Prefix prefix = exchange.prefix(measure);
    const bool is_answer = query.target - 1 - prefix.before < measure;
    const Bin found = exchange.broadcast(is_answer, Bin{uint32_t(own_bin), count, prefix.before});
    return prefix.total < query.target ? Bin{} : found;
  }

  /// Writes this block's part of the probabilities: `scale` times the highest token's, 0 outside the cut.
  SUREKERN_DEVICE void write_probabilities(float* out, int64_t stride, Depth cut, float scale) const {
    const Cut edge(ranking, cut);
    column_.write(out, stride, edge.logit, [&](float logit, int32_t id) {
      return (edge.keeps(logit, id) ? probability_of(logit, ranking) : 0.0f) * scale;
    });
  }

 private:
  /// A cut in the form that is quickest to test.
  struct Cut {
    float logit;
    uint32_t id;

    SUREKERN_DEVICE Cut(const Ranking& ranking, Depth cut)
        : logit(ranking.lowest_logit(cut)), id(uint32_t(cut)) {}
    SUREKERN_DEVICE Cut(float its_logit, int32_t its_id) : logit(its_logit), id(uint32_t(its_id)) {}
    SUREKERN_DEVICE bool keeps(float other, int32_t other_id) const {
      return (other > logit) | ((other == logit) & (uint32_t(other_id) < id));
    }
  };

  /// Tries to settle the filters among the highest tokens. False if they keep more, or too many tokens tie.
  SUREKERN_DEVICE bool apply_to_shortlist(const RowSettings& settings, Outcome& outcome) {
    const bool has_k = has_top_k(settings, vocabulary);
    if (is_greedy(settings) || (has_k && settings.top_k > kMostShortlistK)) return false;
    if (!has_k && settings.top_p == 1 && settings.min_p == 0) return false;
    if (threadIdx.x == 0) shared_.shortlist.count = 0;
    const float lowest = logit_reached_by_columns(has_k ? uint32_t(settings.top_k) : kNucleusShortlistK);
    if (!has_k && probability_of(lowest, ranking) > kFlatShortlist) return false;

    if (!has_k) {
      const Mass of_block = exchange.prefix(summarised_mass()).total;
      if (threadIdx.x == 0) shared_.shortlist.mass = of_block;
    }
    Shortlist list(ranking, column_.spare_array(0));
    const auto any = [](float, int32_t) { return true; };
    const bool is_settled = list.gather(column_, exchange, lowest, any, shared_.shortlist, has_k) &&
                            list.apply_filters(exchange, settings, outcome);
    if (!is_settled) exchange.cluster.sync();  // no block reads this one's list any more
    return is_settled;
  }

  SUREKERN_DEVICE float logit_reached_by_columns(uint32_t count) {
    return logit_reached_by(count, [&](auto add) { add(column_highest_); });
  }

  /// Of this thread's segments.
  SUREKERN_DEVICE Mass summarised_mass() const {
    Mass mass = 0;
#pragma unroll 2
    for (int number = 0; number < plan_.rounds_per_block; ++number) {
      const Segment segment = column_.segment(number);
      // A segment has mass only if `pick` will find a token in it.
      const float top = probability_of(segment.highest, ranking) * ranking.unit;
      mass += top > 0.5f ? __float2ull_rn(top * segment.sum) : 0;
    }
    return mass;
  }

  /// Near 1. Full division would call a subroutine.
  static SUREKERN_DEVICE double quotient(double a, double b) {
    return 1 + double(__fdividef(float(a - b), float(b)));
  }

  /// A logit that at least `count` of the finite maxima which `for_each` names reach, or that `share` of them
  /// do; -inf if they are too few. Bins go by the distance from the highest logit, 32 to an octave.
  template <class ForEach>
  SUREKERN_DEVICE float logit_reached_by(uint32_t count, ForEach for_each, float share = 0) {
    constexpr int kShift = 18, kFirstBin = (127 - 7) << (23 - kShift);
    uint32_t* counts = shared_.bins[0].counts;  // no other block has had reason to read them yet
    counts[threadIdx.x] = 0;
    __syncthreads();  // the bins are empty
    for_each([&](float maximum) {
      const int bin = (__float_as_int(fmaxf(ranking.highest - maximum, 0.0f)) >> kShift) - kFirstBin;
      if (maximum > -kInfinity) atomicAdd(counts + greater(lesser(bin, kBins - 1), 0), 1);
    });
    __syncthreads();  // and full
    const uint32_t own = counts[threadIdx.x];
    const Exchange::Prefix prefix = exchange.prefix(own);
    count = greater(count, uint32_t(share * float(prefix.total)) + 1);
    const int bins = __syncthreads_count(prefix.before < count);
    return bins == kBins ? -kInfinity : ranking.highest - __int_as_float((kFirstBin + bins) << kShift);
  }

  SUREKERN_DEVICE void fill_bins(Bins& bins, const BinQuery& query) {
    // Masses that share a bin are added together first, which spares rows full of ties most of their atomics.
    // The GPU itself joins a warp's increments.
    uint32_t bin = 0, count = 0;
    Mass mass = 0;
    const auto flush = [&] {
      if (count != 0) atomicAdd(bins.counts + bin, count);
      if (mass != 0) {
        const uint32_t low = uint32_t(mass);
        const uint32_t carry = atomicAdd(bins.masses_low + bin, low) + low < low;
        if (const uint32_t high = uint32_t(mass >> 32) + carry) atomicAdd(bins.masses_high + bin, high);
      }
      count = 0;
      mass = 0;
    };
    column_.for_each_token(ranking.lowest_logit(query.last), [&](float logit, int32_t id) {
      const Depth offset = ranking.depth(logit, id) - query.first;
      if (offset > query.last - query.first) return;
      const uint32_t next_bin = uint32_t(offset >> query.shift);
      if (!query.by_mass) {
        atomicAdd(bins.counts + next_bin, 1);
        return;
      }
      if (next_bin != bin) flush();
      bin = next_bin;
      ++count;
      mass += weight_of(logit, ranking);
    });
    flush();
  }

  Column<T> column_;
  const SamplingPlan& plan_;
  SamplingShared& shared_;
  int bin_set_ = 0;
  float column_highest_;
  uint32_t above_ = 0;
  // Of the last weighing.
  Depth cut_;
  Mass mass_before_, column_mass_;
};

}  // namespace surekern::detail::topp
