// Attention's gradients on the CPU. As in the forward pass, a band's own rows lie across the vector lanes.
#pragma once

#include "surekern/fmha/backward/args.h"
#include "surekern/fmha/backward/shared_mask.h"
#include "surekern/fmha/backward/sinks.h"
#include "surekern/fmha/cpu.h"

namespace surekern::detail::fmha {
inline namespace SUREKERN_ISA {

template <class T, Pass kPass>
class BandBlock {
 public:
  static constexpr bool kOwnsKeys = owns_keys(kPass);
  static constexpr int kVectors = kMostRowVectors, kRows = kVectors * kLanes, kOthers = 96;

  static int64_t scratch_floats(const GradientProblem& problem) {
    return 2 * ((problem.head_size + problem.value_size + kOthers) * kRows + kOthers * tile_pitch(problem));
  }

  BandBlock(const GradientProblem& problem, const Band<int64_t>& band, float* scratch)
      : problem_(problem), band_(band), pitch_(tile_pitch(problem)) {
    for (int member = 0; member < 2; ++member) {
      const int own_floats = problem.size(member) * kRows;
      own_[member] = scratch;
      sums_[member] = own_[member] + own_floats;
      products_[member] = sums_[member] + own_floats;
      tiles_[member] = products_[member] + kOthers * kRows;
      scratch = tiles_[member] + kOthers * pitch_;
      std::memset(own_[member], 0, 2 * size_t(own_floats) * sizeof(float));
      for (int64_t row = band.live.begin; row < band.live.end; ++row) {
        load_row(problem.pair(kOwnsKeys, member), band.first_row + row, own_head(), member, tiles_[member]);
        for (int column = 0; column < problem.size(member); ++column)
          own_[member][column * kRows + row] = tiles_[member][column];
      }
    }
  }

  void add_step(int64_t head, int64_t first, int count) {
    for (int member = 0; member < 2; ++member) {
      for (int other = 0; other < count; ++other) {
        load_row(problem_.pair(!kOwnsKeys, member), first + other, kOwnsKeys ? head : band_.kv_head, member,
                 tiles_[member] + other * pitch_);
      }
      multiply<kVectors, 6, kSummedColumns<T>>(tile(member), own_[member], products_[member], nullptr, 0,
                                               count, problem_.size(member));
    }
    for (int vector = 0; vector < kVectors; ++vector) weigh(vector, head, first, count);
    Floats ones[kVectors];
    for (Floats& one : ones) one = broadcast(1);
    for (int member = 0; member < kGradients; ++member) {
      multiply<kVectors, 6, kSummedColumns<T>>(tile(member).transposed(), products_[1 - member],
                                               sums_[member], ones, 0, problem_.size(member), count);
    }
  }

  /// After a step of `Pass::mask`.
  float score_gradient(int row, int other) const { return products_[1][other * kRows + row]; }

  void store() {
    for (int row = 0; row < lesser<int64_t>(band_.rows, kRows); ++row) {
      const bool is_live = band_.live.holds(row);
      if (kPass == Pass::terms) problem_.set_terms<T>(band_, row, weight_sums_[row], product_sums_[row]);
      for (int member = 0; member < kGradients; ++member) {
        const float factor = member == 0 ? problem_.score.gradient_factor() : 1;
        for (int column = 0; column < problem_.size(member); ++column)
          tiles_[0][column] = is_live ? sums_[member][column * kRows + row] * factor : band_.blank();
        const Strided<4>& array = problem_.gradient(kOwnsKeys, member);
        const Line<T> to{array.at<T>(band_.index, band_.first_row + row, own_head()), array.strides[3]};
        for_each_vector(problem_.size(member), [&](int64_t first, int count) {
          to.store(first, count, load_vector(tiles_[0] + first));
        });
      }
    }
  }

 private:
  static constexpr int kGradients = kPass == Pass::terms || kPass == Pass::mask ? 0 : kOwnsKeys ? 2 : 1;

  int64_t own_head() const { return kOwnsKeys ? band_.kv_head : band_.head; }
  FloatMatrix tile(int member) const { return {tiles_[member], pitch_, 1}; }

  void load_row(const Strided<4>& array, int64_t row, int64_t head, int member, float* to) const {
    copy_as_floats(Line<const T>{array.at<const T>(band_.index, row, head), array.strides[3]},
                   problem_.size(member), to);
  }

  /// For one vector: Q K^T becomes P, and dP becomes dS.
  void weigh(int vector, int64_t head, int64_t first, int count) {
    const ScoreRule rule = problem_.score;
    Ints begin{}, end{};
    DropoutWords words{};
    Floats distances{}, lse{}, delta{}, delta_rest{}, share{};
    for (int lane = 0, row = vector * kLanes; lane < kLanes; ++lane, ++row) {
      if (!band_.live.holds(row)) continue;
      const Interval<int> visible = in_tile(band_.visible(row), first, count);
      begin[lane] = visible.begin;
      end[lane] = visible.end;
      distances[lane] = float(band_.position + row - first);
      if (problem_.dropout) words[lane] = band_.dropout_word(kOwnsKeys, head, band_.first_row + row);
      if (kOwnsKeys) continue;
      const int64_t query = band_.first_row + row;
      const RowTerms terms = kPass == Pass::terms ? problem_.terms_from_lse(band_.index, head, query)
                                                  : problem_.terms_of(band_.index, head, query);
      lse[lane] = terms.lse;
      delta[lane] = terms.delta;
      delta_rest[lane] = terms.delta_rest;
      share[lane] = terms.share;
    }
    const Floats slope = broadcast(problem_.slope(band_.number, head));
    for (int other = 0; other < count; ++other) {
      const int place = other * kRows + vector * kLanes;
      float* const to_p = products_[0] + place;
      float* const to_ds = products_[1] + place;
      if (kOwnsKeys) {
        const RowTerms& terms = problem_.terms_of(band_.index, head, first + other);
        lse = broadcast(terms.lse);
        delta = broadcast(terms.delta);
        delta_rest = broadcast(terms.delta_rest);
        share = broadcast(terms.share);
      }
      const Floats kept =
          problem_.dropout
              ? dropout_factors(problem_.dropout, words, band_.dropout_word(!kOwnsKeys, head, first + other))
              : broadcast(1);
      const Floats dp = load_vector(to_ds) * kept;
      Floats ds_per_p = dp - delta - delta_rest;
      Floats scores =
          rule.transformed<VectorMath>(load_vector(to_p), kPass == Pass::mask ? nullptr : &ds_per_p);
      if (problem_.slopes) scores = ScoreRule::with_alibi(scores, slope, distances - float(other));
      const Ints is_visible = (other >= begin) & (other < end);
      if (problem_.mask)
        scores = with_mask(scores, is_visible, head, band_.first_row + vector * kLanes, first + other);
      const Floats weights = is_visible ? power_of_two((scores - lse) * kLog2E) * share : Floats{};
      if constexpr (kPass == Pass::terms) {
        for (int lane = 0; lane < kLanes; ++lane) {
          weight_sums_[vector * kLanes + lane] += weights[lane];
          product_sums_[vector * kLanes + lane] += double(weights[lane]) * dp[lane];
        }
      } else {
        store_vector(to_p, weights * kept);
        store_vector(to_ds, weights * ds_per_p);
      }
    }
  }

  Floats with_mask(Floats scores, Ints is_visible, int64_t head, int64_t own, int64_t other) const {
    for (int lane = 0; lane < kLanes; ++lane, ++own) {
      if (!is_visible[lane]) continue;
      scores[lane] = ScoreRule::with_mask(
          scores[lane],
          problem_.mask_term(band_.index, head, kOwnsKeys ? other : own, kOwnsKeys ? own : other));
    }
    return scores;
  }

  const GradientProblem& problem_;
  const Band<int64_t>& band_;
  int pitch_;
  // For each member of a pair. These have one row for a column or another row, and the band's rows along it.
  // `products_` are Q K^T and dP, and `sums_` are dQ, or dK and dV.
  float *own_[2], *sums_[2], *products_[2];
  float* tiles_[2];  // the other pair's, as floats
  double weight_sums_[kRows] = {}, product_sums_[kRows] = {};
};

template <class T, Pass kPass>
Status run_pass(const GradientProblem& problem, Cpu cpu) {
  using Block = BandBlock<T, kPass>;
  constexpr bool kOwnsKeys = Block::kOwnsKeys;
  const int64_t tiles = problem.tiles(kOwnsKeys, Block::kRows), heads = problem.head_count(kOwnsKeys);
  const int64_t cost = (problem.length(!kOwnsKeys) + Block::kRows) * (problem.head_size + problem.value_size);
  const Tasks tasks{problem.batch * heads * tiles, cost, Block::scratch_floats(problem)};
  return parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
    const Division in_head = divide(task, tiles), in_batch = divide(in_head.quotient, heads);
    // The first keys and the last queries meet the most.
    const int64_t tile = kOwnsKeys ? in_head.remainder : tiles - 1 - in_head.remainder;
    const auto band =
        problem.band<int64_t>(kOwnsKeys, in_batch.quotient, in_batch.remainder, tile, Block::kRows);
    if (band.rows == 0) return;
    Block block(problem, band, scratch);
    for (int64_t head = band.head; head < band.head + problem.heads_to_meet(band, kPass); ++head) {
      for (int64_t first = band.met.begin; first < band.met.end; first += Block::kOthers)
        block.add_step(head, first, int(lesser<int64_t>(band.met.end - first, Block::kOthers)));
    }
    block.store();
  });
}

/// A task is a tile of the mask's gradient: see mask_gradient.h.
template <class T>
Status find_mask_gradient(const GradientProblem& problem, const Dims& mask, Cpu cpu) {
  using Block = BandBlock<T, Pass::mask>;
  constexpr int kRows = Block::kRows, kKeys = Block::kOthers;
  const MaskGradientTiles tiles(problem, mask, kRows, kKeys);
  const Tasks tasks{tiles.count(), (tiles.terms() + 1) * kKeys * (problem.head_size + problem.value_size),
                    2 * kRows * kKeys + Block::scratch_floats(problem)};
  return parallel_for(cpu, tasks, [&](int64_t tile, float* scratch) {
    double* const sums = reinterpret_cast<double*>(scratch);
    std::fill_n(sums, kRows * kKeys, 0.0);
    for (int64_t number = 0; number < tiles.terms(); ++number) {
      const ScoreTile term = tiles.term(tile, number);
      const auto band = problem.band<int64_t>(false, term.index, term.head, term.row_tile, kRows);
      const int64_t first = term.key_tile * kKeys;
      const Interval<int> keys = in_tile(band.met, first, kKeys);
      if (keys.empty()) continue;
      Block block(problem, band, scratch + 2 * kRows * kKeys);
      block.add_step(term.head, first + keys.begin, keys.end - keys.begin);
      for (int key = keys.begin; key < keys.end; ++key) {
        for (int row = int(band.live.begin); row < band.live.end; ++row)
          sums[key * kRows + row] += block.score_gradient(row, key - keys.begin);
      }
    }
    tiles.store(problem.grad_mask, tile, 0, 1, [&](int row, int key) { return sums[key * kRows + row]; });
  });
}

template <class T>
Status attend_backward(const AttentionBackwardArgs<T>& args, Function function, Cpu cpu) {
  return run_checked(args, function, cpu, [&](GradientProblem problem, auto type) -> Status {
    using Element = typename decltype(type)::type;
    FloatBuffer terms;
    SUREKERN_TRY(terms.allocate(problem.term_count() * int64_t{sizeof(RowTerms) / sizeof(float)}));
    problem.terms = reinterpret_cast<RowTerms*>(terms.data());
    SUREKERN_TRY(run_pass<Element, Pass::terms>(problem, cpu));
    SUREKERN_TRY(run_pass<Element, Pass::queries>(problem, cpu));
    SUREKERN_TRY(run_pass<Element, Pass::keys_and_values>(problem, cpu));
    if (problem.grad_mask) SUREKERN_TRY(find_mask_gradient<Element>(problem, args.mask.shape, cpu));
    SUREKERN_TRY(find_sink_gradients(problem, cpu));
    if (!finds_shared_mask_gradient(args)) return {};
    const SharedMaskGradient mask(problem, args.grad_mask);
    return parallel_for(cpu, {mask.tiles.count(), 16 * (mask.tiles.terms() + 1)},
                        [&](int64_t entry, float*) { mask.store(entry, mask.sum(problem, entry, 0, 1)); });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::fmha
