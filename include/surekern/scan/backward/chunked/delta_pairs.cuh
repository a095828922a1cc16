// The delta rule's pair kernel: see pairs.cuh and delta_chunk.cuh.
//
// A token adds u = w e, with w = beta / n^2. It reads the state twice: with q, for f dy; and before it adds, with k,
// for -w du. Each kind of read has its own G, and a warpgroup that finds it:
//
//   warpgroup   rows of G   times a state            its sums   at the end, also from the other's G
//   0           f dy        f dy S                   dq         G0 k
//   1           -w du       -w du S and w e dS       dk         G1 k + G1^T k + G0^T q
//
// When keys repeat, e, du and G are large and cancel, so they are sums of two bfloat16.
#pragma once

#include "surekern/scan/backward/chunked/kept_products.cuh"
#include "surekern/scan/backward/chunked/pairs.cuh"

namespace surekern::detail::scan {

template <class T, int kEntries, bool kOnHopper>
class DeltaPairs {
 public:
  /// Any GPU has room for a stage of half a panel.
  static constexpr int kPanel = kOnHopper ? pair_panel(dtype_of<T>(), kEntries) : kPanelChannels / 2;
  static constexpr int kSpan = span_of(Rule::delta), kBlocks = kSpan / 16, kSlices = kPanel / kSliceChannels;
  using Strips = KeptStrips<kSpan>;

  /// What the warps have found for one head's tokens.
  struct Terms {
    /// As the later one of a pair, from each warpgroup.
    float later[2][kSpan];
    /// As the earlier one, without its w: from each warp, with dS, and with itself.
    float earlier[2 * kBlocks][kSpan], leaving[kSpan], with_itself[kSpan];
    float through_span[2 * kBlocks];
  };

  struct Shared {
    struct Stage {
      SwizzledTile<kSpan, kPanelColumns> dy;
      Strips e[kSlices], du[kSlices];
      KeptSlice<T, kEntries> states[2][kSlices];
      SpanDecays<kSpan> decays;
    };

    PairWork work;
    /// For q and k: f and 1 / n^2; and the inverse of the sum of squares.
    alignas(16) float factors[2][kSpan], inverse_squares[2][kSpan];
    Terms terms;
    SwizzledTile<kSpan, kEntries> keys[2];
    union {
      Stage stages[PairStages::kMost];
      /// After the last step: each warpgroup's G, summed over the heads.
      Strips weights[2][kBlocks];
    };
    static_assert(sizeof weights <= sizeof(Stage));
  };

  SUREKERN_DEVICE DeltaPairs(const GradientParams& params, const PairPlan& plan, Shared& shared)
      : params_(params), problem_(params.problem), plan_(plan), shared_(shared), work_(shared.work) {}

  SUREKERN_DEVICE void run() {
    const auto load = [&](int, int stage) { start_copies(shared_.stages[stage]); };
#pragma unroll 1
    for (int which = kQ; which <= kK; ++which) start_keys_copy<T>(shared_.keys[which], problem_, plan_, work_, which == kQ);
    PairStages stages(plan_.stages, work_.steps, load);
    weights_.clear();
#pragma unroll 1
    for (int head = 0; head * plan_.panels < work_.steps; ++head) {
      HeadSums sums;
      sums.dots.clear();
      Stage* stage;
#pragma unroll 1
      for (int panel = 0; panel < plan_.panels; ++panel) {
        stage = &shared_.stages[stages.template next<kOnHopper>(load)];
        if (head + panel == 0) find_factors();
        add_panel(*stage, sums);
      }
      add_pairs(stage->decays, sums);
      __syncthreads();  // the terms are written, and no warp reads a stage's tiles
      if (threadIdx.x < kSpan) store_terms(stage->decays, head);
    }
    __syncthreads();  // nor its decays
    finish();
  }

 private:
  using Stage = typename Shared::Stage;
  using Products = KeptProducts<kOnHopper>;
  static constexpr int kQ = 0, kK = 1;

  /// Over a head's panels. All but `dots` are each lane's part.
  struct HeadSums {
    /// dy . e, or du . e.
    Accumulator<kSpan> dots;
    /// The keys' dots with the products of S and of dS, and the dot of those two.
    ByRow with_state{}, with_change{};
    float of_states = 0;
  };

  SUREKERN_DEVICE void start_copies(Stage& stage) {
    const auto [number, panel] = loaded_;
    loaded_.advance(plan_.panels);
    const int head = work_.first_head + number, first = panel * kSlices, column = panel * kPanel;
    start_span_copy(stage.dy, params_.gated, params_.gated.at<const T>(work_.index, work_.first, head, column),
                    work_.tokens, lesser(problem_.head_size - column, kPanel), plan_.copies_wide);
    static_assert(sizeof(Strips) == kPairThreads * sizeof(KeptRow));
    const KeptValues& errors = params_.errors;
    const unsigned thread = fresh_thread_number(), token = thread % kSpan;
    const KeptRow* from = errors.at(head, first, work_.index * problem_.length + work_.first + token) + thread / kSpan * errors.tokens;
    const int slices = int(token) < work_.tokens ? errors.slices - first : 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice, from += KeptValues::kStrips * errors.tokens) {
      start_copy(shared_address(stage.e + slice) + 16 * thread, from, slice < slices);
      start_copy(shared_address(stage.du + slice) + 16 * thread, from + (params_.value_changes.rows - errors.rows), slice < slices);
    }
    start_object_copy(stage.decays, static_cast<const SpanDecays<kSpan>*>(params_.decays) + (work_.number * problem_.heads + head));
    if (work_.state) start_state_copy(stage.states[0], work_.state, params_.states.head_bytes, number, first);
    if (work_.change) start_state_copy(stage.states[1], work_.change, params_.states.head_bytes, number, first);
  }

  SUREKERN_DEVICE void find_factors() const {
    ByRow squares{};
    if (problem_.l2_norm) {
      Block products;
      products.clear();
#pragma unroll
      for (int entry = 0; entry < kEntries; entry += 16) {
        const auto own = InputBlock<T>::load(shared_.keys[side_], row_, entry).elements;
        const uint32_t again[] = {own.words[0], own.words[2], own.words[1], own.words[3]};
        add_product<T>(products.values, own.words, again);
      }
      squares = ByRow::diagonal_of(products);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Block::row(0) / 2 != threadIdx.x % 4) continue;  // another lane has the diagonal
      const float root = problem_.l2_norm ? inverse_root(squares.of[half] + kNormEpsilon) : 1;
      shared_.factors[side_][row_ + Block::row(half)] = root * (side_ == kQ ? problem_.scale : root);
      shared_.inverse_squares[side_][row_ + Block::row(half)] = root * root;
    }
    __syncthreads();
  }

  /// f, or w.
  SUREKERN_DEVICE ByRow own_weights(const SpanDecays<kSpan>& decays) const {
    const ByRow factors = ByRow::load(shared_.factors[side_] + row_), betas = ByRow::load(decays.weights + row_);
    return by_row([&](int half) { return side_ == kQ ? factors.of[half] : factors.of[half] * betas.of[half]; });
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
      const ByRow to_state = decays_to_state(stage.decays, row_, !is_after), weights = own_weights(stage.decays);
      const float sign = side_ == is_after ? 1 : -1;
      const ByRow factors = by_row([&](int half) { return sign * weights.of[half] * to_state.of[half]; });
      ByRow dots{};
#pragma unroll
      for (int first = 0; first < kEntries; first += 64) {
        const auto product = Products::with_state(rows, stage.states[is_after], first);
#pragma unroll
        for (int entry = 0; entry < 64; entry += 16)
          gradient_.add_through_state(product.values + entry / 2, first + entry, factors, shared_.keys[side_], row_, dots);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sums.with_state.of[half] += is_after ? 0 : factors.of[half] * dots.of[half];
        sums.with_change.of[half] += is_after ? to_state.of[half] * dots.of[half] : 0;
      }
    }
    if (side_ == kQ && work_.state && work_.change)
      sums.of_states += dot_of_states<kSlices, kPairThreads / 2>(stage.states[0], stage.states[1]);
  }

  SUREKERN_DEVICE void add_pairs(const SpanDecays<kSpan>& decays, const HeadSums& sums) {
    Accumulator<kSpan> products;
    products.clear();
#pragma unroll 2
    for (int entry = 0; entry < kEntries; entry += 16) {
      const auto own = InputBlock<T>::load(shared_.keys[side_], row_, entry);
#pragma unroll
      for (int column = 0; column < kSpan; column += 16)
        add_input_product(products.values + column / 2, own, shared_.keys[kK], column, entry);
    }
    Terms& terms = shared_.terms;
    const ByRow own_logs = ByRow::load(decays.log_sums + row_), unsigned_weights = own_weights(decays);
    const ByRow weights = by_row([&](int half) { return side_ == kQ ? unsigned_weights.of[half] : -unsigned_weights.of[half]; });
    const int lane = fresh_thread_number() % 32, place = row_ + Block::row(0) - Block::first_column();
    ByRow later = sums.with_state, with_itself{};
#pragma unroll
    for (int column = 0; column < kSpan; column += 16) {
      const Block logs = along_columns(decays.log_sums + column),
                  others = along_columns(decays.weights + column) * along_columns(shared_.factors[kK] + column);
      float earlier[4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = Block::half_of(i), own = column / 2 + i, distance = place + 8 * half - column - Block::column_of(i);
        // Only q reads what its own token has added.
        const float read = distance >= side_ ? sums.dots.values[own] * weights.of[half] * fast_exp2(own_logs.of[half] - logs.values[i]) : 0;
        weights_.values[own] = fmaf(read, others.values[i], weights_.values[own]);
        float term = read * products.values[own];
        if (half == i / 4 && distance == 0) with_itself.of[half] = term, term = 0;
        later.of[half] = fmaf(term, others.values[i], later.of[half]);
        earlier[i / 4 * 2 + i % 2] += term;
      }
      float sum = sum_one_each(earlier, 4);
      sum += __shfl_xor_sync(kWholeWarp, sum, 16);
      if (lane < 16) terms.earlier[threadIdx.x / 32][column + lane / 8 * 8 + Block::first_column() + lane / 4 % 2] = sum;
    }
    const ByRow second = side_ == kQ ? with_itself : sums.with_change;
    float* const to = lane % 2 == 0 ? terms.later[side_] : side_ == kQ ? terms.with_itself : terms.leaving;
    to[row_ + Block::row(lane % 4 / 2)] = sum_one_each({later.of[0], second.of[0], later.of[1], second.of[1]}, 1);
    const float of_states = warp_sum(sums.of_states);
    if (lane == 0) terms.through_span[threadIdx.x / 32] = of_states;
  }

  /// By a thread for each token.
  SUREKERN_DEVICE void store_terms(const SpanDecays<kSpan>& decays, int head) const {
    const Terms& found = shared_.terms;
    const int token = fresh_thread_number();
    const float factor = shared_.factors[kK][token], weight = factor * decays.weights[token];
    const float earlier = sum_in_pairs<2 * kBlocks>([&](int warp) { return found.earlier[warp][token]; });
    const float leaving = work_.has_successor(token) ? found.leaving[token] : 0;
    auto& terms = static_cast<PairTerms<kSpan>*>(params_.terms)[work_.number * problem_.heads + work_.first_head + head];
    terms.tokens[token] = {found.later[kQ][token] + found.later[kK][token] - weight * (earlier + leaving),
                           factor * (earlier + found.leaving[token] + found.with_itself[token])};
    const float crossing = warp_sum(weight * leaving, 16);
    if (token % 16 == 0)
      terms.blocks[token / 16] = {fmaf(fast_exp2(decays.log_sums[kSpan - 1]), found.through_span[token / 16], crossing), 0};
  }

  SUREKERN_DEVICE void finish() {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      store_strips(weights_.values + 8 * block, shared_.weights[side_][block].rows[0] + row_ + Block::row(0), kSpan, 8);
    __syncthreads();
    // First the earlier tokens. For dk then the later ones, of each G.
    const int own = row_ / 16, later = kBlocks - own;
#pragma unroll 1
    for (int job = 0; job <= own + 2 * later * side_; ++job) {
      const int which = job <= own ? side_ : (job - own - 1) % 2, row = 16 * (job <= own ? job : own + (job - own - 1) / 2);
      const Fine weights = job <= own ? shared_.weights[which][job].load(row_) : shared_.weights[which][own].load_transposed(row);
      gradient_.add_pairs(weights, shared_.keys[job <= own ? kK : which], row);
    }
    if (problem_.l2_norm) gradient_.project(ByRow::load(shared_.inverse_squares[side_] + row_), shared_.keys[side_], row_);
    gradient_.store(params_, plan_, work_, side_ == kQ, row_);
  }

  const GradientParams& params_;
  const GradientProblem& problem_;
  const PairPlan& plan_;
  Shared& shared_;
  const PairWork& work_;
  /// kQ or kK, and the warp's first token.
  const int side_ = uniform(threadIdx.x / 128), row_ = uniform(threadIdx.x / 32) % unsigned{kBlocks} * 16;
  PanelPlace loaded_;
  Accumulator<kSpan> weights_;
  KeyGradient<T, kEntries> gradient_;
};

template <class T, int kEntries, bool kOnHopper>
__global__ void __launch_bounds__(kPairThreads, 1)
    delta_pairs_kernel(const __grid_constant__ GradientParams params, const __grid_constant__ PairPlan plan) {
  if constexpr (kBuildsHopper || !kOnHopper) {
    using Block = DeltaPairs<T, kEntries, kOnHopper>;
    auto& shared = aligned_shared<typename Block::Shared>();
    wait_for_earlier_kernels();
    if (__syncthreads_or(threadIdx.x == 0 && shared.work.find(params, plan, blockIdx.x))) Block(params, plan, shared).run();
  }
}

template <class T, int kEntries>
Status launch_delta_pairs(const GradientParams& params, PairPlan plan, const GpuFacts& gpu, Cuda cuda) {
  return dispatch_flag(gpu.has_wgmma, [&](auto on_hopper) {
    constexpr bool kOnHopper = decltype(on_hopper)::value;
    using Block = DeltaPairs<T, kEntries, kOnHopper>;
    const int bytes = choose_stages<typename Block::Shared>(plan, gpu);
    plan.panels = ceil_div(params.problem.head_size, Block::kPanel);
    return launch<delta_pairs_kernel<T, kEntries, kOnHopper>>(
        {params.spans * params.problem.groups * params.head_parts, kPairThreads, bytes}, cuda, params, plan);
  });
}

}  // namespace surekern::detail::scan
