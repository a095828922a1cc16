// The delta rule's pair kernel: see pairs.cuh and delta_chunk.cuh.
//
// A token adds u = w e, with w = beta / n^2. It reads the state twice: with q, for f dy; and before it adds,
// with k, for -w du. Each kind of read has its own G, and a warpgroup that finds it:
//
//   warpgroup   rows of G   times a state            its sums   at the end, also from the other's G
//   0           f dy        f dy S                   dq         G0 k
//   1           -w du       -w du S and w e dS       dk         G1 k + G1^T k + G0^T q
//
// When keys repeat, e, du and G are large and cancel, so they are sums of two bfloat16.
#pragma once

#include "surekern/scan/backward/chunked/delta_stages.cuh"
#include "surekern/scan/backward/chunked/kept_products.cuh"

namespace surekern::detail::scan {

template <class T, int kEntries, bool kOnHopper>
class DeltaPairs {
 public:
  using Shared = DeltaPairShared<T, kEntries, kOnHopper>;
  static constexpr int kSpan = Shared::kSpan, kBlocks = Shared::kBlocks, kSlices = Shared::kSlices;

  /// For the block's item of that number.
  SUREKERN_DEVICE DeltaPairs(const GradientParams& params, const PairPlan& plan, Shared& shared,
                             unsigned item)
      : params_(params),
        problem_(params.problem),
        plan_(plan),
        shared_(shared),
        work_(shared.work_of(item)),
        keys_(shared.keys_of(item)) {}

  /// `next_stage()` gives a step's, once it is full.
  template <class NextStage>
  SUREKERN_DEVICE void run(NextStage next_stage) {
    Stage* stage;
    weights_.clear();
#pragma unroll 1
    for (int head = 0; head < work_.heads; ++head) {
      HeadSums sums;
      sums.dots.clear();
#pragma unroll 1
      for (int panel = 0; panel < plan_.panels; ++panel) {
        stage = &next_stage();
        if (head + panel == 0) find_factors();
        add_panel(*stage, sums);
      }
      add_pairs(stage->decays, sums);
      __syncthreads();  // the terms are written, and no warp reads a stage's tiles
      if (threadIdx.x < kSpan) store_terms(stage->decays, head);
    }
    finish(stage->weights());
  }

 private:
  using Stage = typename Shared::Stage;
  using Products = KeptProducts<kOnHopper>;
  /// The entries of a product with a state, as registers allow.
  static constexpr int kAtOnce = !kOnHopper ? 16 : std::is_same_v<T, Float16> ? 32 : 64;

  /// Over a head's panels. All but `dots` are each lane's part.
  struct HeadSums {
    /// dy . e, or du . e.
    Accumulator<kSpan> dots;
    /// The keys' dots with the products of S and of dS, and the dot of those two.
    ByRow with_state{}, with_change{};
    float of_states = 0;
  };

  SUREKERN_DEVICE void find_factors() const {
    ByRow squares{};
    if (problem_.l2_norm) {
      Block products;
      products.clear();
#pragma unroll
      for (int entry = 0; entry < kEntries; entry += 16) {
        const auto own = InputBlock<T>::load(keys_[side_], row_, entry).elements;
        const uint32_t again[] = {own.words[0], own.words[2], own.words[1], own.words[3]};
        add_product<T>(products.values, own.words, again);
      }
      squares = ByRow::diagonal_of(products);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Block::row(0) / 2 != fresh_thread_number() % 4) continue;  // another lane has the diagonal
      const float root = problem_.l2_norm ? inverse_root(squares.of[half] + kNormEpsilon) : 1;
      shared_.factors[side_][row_ + Block::row(half)] = root * (side_ == kQ ? problem_.scale : root);
      shared_.inverse_squares[side_][row_ + Block::row(half)] = root * root;
    }
    __syncthreads();
  }

  /// f, or w.
  SUREKERN_DEVICE ByRow own_weights(const SpanDecays<kSpan>& decays) const {
    const ByRow factors = ByRow::load(shared_.factors[side_] + row_),
                betas = ByRow::load(decays.weights + row_);
    return by_row(
        [&](int half) { return side_ == kQ ? factors.of[half] : factors.of[half] * betas.of[half]; });
  }

  SUREKERN_DEVICE void add_panel(Stage& stage, HeadSums& sums) {
    // The second warpgroup goes round again, for dS.
#pragma unroll 1
    for (int is_after = 0; is_after <= side_; ++is_after) {
      PanelRows<kSlices> rows;
      rows.has_low = side_ == kK || std::is_same_v<T, Float16>;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (side_ == kK) {
          rows.slices[slice] = (is_after ? stage.e : stage.du)[slice].load(row_);
        } else if constexpr (std::is_same_v<T, Float16>) {
          rows.slices[slice] = InputBlock<T>::load(stage.dy, row_, 16 * slice).widened();
        } else {
          rows.slices[slice] = {InputBlock<T>::load(stage.dy, row_, 16 * slice).widened(), {}};
        }
      }
      if (!is_after) Products::add_with_values(sums.dots, rows, stage.e, row_);
      if (!(is_after ? work_.change : work_.state)) continue;
      const ByRow to_state = decays_to_state(stage.decays, row_, !is_after),
                  weights = own_weights(stage.decays);
      const float sign = side_ == is_after ? 1 : -1;
      const ByRow factors = by_row([&](int half) { return sign * weights.of[half] * to_state.of[half]; });
      ByRow dots{};
#pragma unroll
      for (int first = 0; first < kEntries; first += kAtOnce) {
        // The branch also keeps the compiler from starting more products than registers hold.
        if (first > 0 && first % 32 == 0 && first >= problem_.state_size) break;
        const auto product = Products::template with_state<kAtOnce>(rows, stage.states[is_after], first);
#pragma unroll
        for (int entry = 0; entry < kAtOnce; entry += 16)
          gradient_.add_through_state(product.values + entry / 2, first + entry, factors, keys_[side_], row_,
                                      dots);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sums.with_state.of[half] += is_after ? 0 : factors.of[half] * dots.of[half];
        sums.with_change.of[half] += is_after ? to_state.of[half] * dots.of[half] : 0;
      }
    }
    if (side_ != kQ || !work_.state || !work_.change) return;
#pragma unroll 2
    for (int slice = 0; slice < kSlices; ++slice)
      sums.of_states +=
          StatePart<KeptSlice<T, kEntries>, 1>(stage.states[0] + slice).dot(stage.states[1] + slice);
  }

  SUREKERN_DEVICE void add_pairs(const SpanDecays<kSpan>& decays, const HeadSums& sums) {
    Accumulator<kSpan> products;
    products.clear();
#pragma unroll 2
    for (int entry = 0; entry < kEntries; entry += 16) {
      const auto own = InputBlock<T>::load(keys_[side_], row_, entry);
#pragma unroll
      for (int column = 0; column < kSpan; column += 16)
        add_input_product(products.values + column / 2, own, keys_[kK], column, entry);
    }
    auto& terms = shared_.terms;
    const ByRow own_logs = ByRow::load(decays.log_sums + row_), unsigned_weights = own_weights(decays);
    const ByRow weights = by_row(
        [&](int half) { return side_ == kQ ? unsigned_weights.of[half] : -unsigned_weights.of[half]; });
    const int lane = fresh_thread_number() % 32, place = row_ + Block::row(0) - Block::first_column();
    ByRow later = sums.with_state, with_itself{};
#pragma unroll
    for (int column = 0; column < kSpan; column += 16) {
      const Block logs = along_columns(decays.log_sums + column),
                  others =
                      along_columns(decays.weights + column) * along_columns(shared_.factors[kK] + column);
      float earlier[4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = Block::half_of(i), own = column / 2 + i,
                  distance = place + 8 * half - column - Block::column_of(i);
        // Only q reads what its own token has added.
        const float read = distance >= side_ ? sums.dots.values[own] * weights.of[half] *
                                                   fast_exp2(own_logs.of[half] - logs.values[i])
                                             : 0;
        weights_.values[own] = fmaf(read, others.values[i], weights_.values[own]);
        float term = read * products.values[own];
        if (half == i / 4 && distance == 0) with_itself.of[half] = term, term = 0;
        later.of[half] = fmaf(term, others.values[i], later.of[half]);
        earlier[i / 4 * 2 + i % 2] += term;
      }
      float sum = sum_one_each(earlier, 4);
      sum += __shfl_xor_sync(kWholeWarp, sum, 16);
      if (lane < 16)
        terms.earlier[kBlocks * side_ + row_ / 16]
                     [column + lane / 8 * 8 + Block::first_column() + lane / 4 % 2] = sum;
    }
    const ByRow second = side_ == kQ ? with_itself : sums.with_change;
    float* const to = lane % 2 == 0 ? terms.later[side_] : side_ == kQ ? terms.with_itself : terms.leaving;
    to[row_ + Block::row(lane % 4 / 2)] =
        sum_one_each({later.of[0], second.of[0], later.of[1], second.of[1]}, 1);
    const float of_states = warp_sum(sums.of_states);
    if (lane == 0) terms.through_span[kBlocks * side_ + row_ / 16] = of_states;
  }

  /// By a thread for each token.
  SUREKERN_DEVICE void store_terms(const SpanDecays<kSpan>& decays, int head) const {
    const auto& found = shared_.terms;
    const int token = fresh_thread_number();
    const float factor = shared_.factors[kK][token], weight = factor * decays.weights[token];
    const float earlier = sum_in_pairs<2 * kBlocks>([&](int warp) { return found.earlier[warp][token]; });
    const float leaving = work_.has_successor(token) ? found.leaving[token] : 0;
    auto& terms = static_cast<PairTerms<kSpan>*>(
        params_.terms)[work_.number * problem_.heads + work_.first_head + head];
    terms.tokens[token] = {found.later[kQ][token] + found.later[kK][token] - weight * (earlier + leaving),
                           factor * (earlier + found.leaving[token] + found.with_itself[token])};
    const float crossing = warp_sum(weight * leaving, 16);
    if (token % 16 == 0)
      terms.blocks[token / 16] = {
          fmaf(fast_exp2(decays.log_sums[kSpan - 1]), found.through_span[token / 16], crossing), 0};
  }

  SUREKERN_DEVICE void finish(typename Shared::Weights& weights) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      store_strips(weights_.values + 8 * block, weights[side_][block].rows[0] + row_ + Block::row(0), kSpan,
                   8);
    __syncthreads();
    add_weighted_keys(weights[side_], std::false_type{}, kK);
#pragma unroll 1
    for (int which = kQ; which <= kK && side_ == kK; ++which)
      add_weighted_keys(weights[which], std::true_type{}, which);
    if (problem_.l2_norm)
      gradient_.project(ByRow::load(shared_.inverse_squares[side_] + row_), keys_[side_], row_);
    gradient_.store(params_, plan_, work_, side_ == kQ, row_);
  }

  /// Adds G, or its transpose, times q or k.
  template <class Transposes>
  SUREKERN_DEVICE void add_weighted_keys(const KeptStrips<kSpan> (&weights)[kBlocks], Transposes, int which) {
    const auto block = [&](int row) {
      return Transposes::value ? weights[row_ / 16].load_transposed(row) : weights[row / 16].load(row_);
    };
    if constexpr (kOnHopper && std::is_same_v<T, BFloat16>) {
      PanelRows<kBlocks> rows{{block(0), block(16), block(32), block(48)}, true};
      Products::add_with_tile(gradient_.sums(), rows, keys_[which]);
    } else {
#pragma unroll 1
      for (int row = Transposes::value ? row_ : 0; row < (Transposes::value ? kSpan : row_ + 16); row += 16)
        gradient_.add_pairs(block(row), keys_[which], row);
    }
  }

  const GradientParams& params_;
  const GradientProblem& problem_;
  const PairPlan& plan_;
  Shared& shared_;
  const PairWork& work_;
  typename Shared::Keys& keys_;
  /// kQ or kK, and the warp's first token.
  const int side_ = uniform(fresh_thread_number() / 128),
            row_ = uniform(fresh_thread_number() / 32) % unsigned{kBlocks} * 16;
  Accumulator<kSpan> weights_;
  KeyGradient<T, kEntries> gradient_;
};

template <class T, int kEntries, bool kOnHopper>
__global__ void __launch_bounds__(kPairThreads, 1)
    delta_pairs_kernel(const __grid_constant__ GradientParams params, const __grid_constant__ PairPlan plan) {
  if constexpr (kBuildsHopper || !kOnHopper) {
    using Shared = DeltaPairShared<T, kEntries, kOnHopper>;
    Shared& shared = *held_in_register(&aligned_shared<Shared>());
    wait_for_earlier_kernels();
    if (threadIdx.x == 0) shared.find_first_items(params);
    __syncthreads();
    DeltaLoader<T, Shared> loader(params, plan, shared);
    const auto load = [&](int, int stage) { loader.start_copies(shared.stages[stage]); };
    PairStages stages(plan.stages, INT_MAX, load);
#pragma unroll 1
    for (unsigned item = 0; shared.work_of(item).heads > 0; ++item) {
      DeltaPairs<T, kEntries, kOnHopper>(params, plan, shared, item).run([&]() -> auto& {
        return shared.stages[stages.template next<kOnHopper>(load)];
      });
      // The first warp has the least to do at an item's end.
      if (threadIdx.x == 0) shared.find_item(params, item + 2);
    }
  }
}

template <class T, int kEntries>
Status launch_delta_pairs(const GradientParams& params, PairPlan plan, const GpuFacts& gpu, Cuda cuda) {
  return dispatch_flag(gpu.has_wgmma, [&](auto on_hopper) {
    constexpr bool kOnHopper = decltype(on_hopper)::value;
    using Shared = DeltaPairShared<T, kEntries, kOnHopper>;
    const int bytes = choose_stages<Shared>(plan, gpu);
    plan.panels = ceil_div(params.problem.head_size, Shared::kPanel);
    const int64_t items = params.pair_items(),
                  blocks = kOnHopper ? lesser<int64_t>(items, gpu.multiprocessors) : items;
    return launch<delta_pairs_kernel<T, kEntries, kOnHopper>>({blocks, kPairThreads, bytes}, cuda, params,
                                                              plan);
  });
}

}  // namespace surekern::detail::scan
