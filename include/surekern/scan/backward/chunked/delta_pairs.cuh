// The delta rule's pair kernel: see pairs.cuh and delta_chunk.cuh.
//
// A token reads the state twice: with q, for dy; and before it adds to it with k, for -w du. So there are four kinds
// of meeting. Each warp has one with earlier tokens and one with later ones, five blocks in all:
//
//   warps    own        others               state    adds to
//   0 to 3   dy, q      earlier w e, k       S        dq
//            w e, k     later -w du, k                dk, which they hand to the others
//   4 to 7   -w du, k   earlier w e, k       S        dk
//            w e, k     later f dy, q        dS       dk
//
// Of w = beta / n^2 and f, what the heads share is applied once, to the products and to the sums.
#pragma once

#include "surekern/scan/backward/chunked/pairs.cuh"

namespace surekern::detail::scan {

template <class T, int kEntries, int kPanel>
class DeltaPairs {
 public:
  static constexpr int kSpan = span_of(Rule::delta), kBlocks = kSpan / 16, kSlices = kPanel / kSliceChannels;
  using Keys = SwizzledTile<kSpan, kEntries>;
  using Kept = KeptRow[kSlices][kSpan];

  struct Shared {
    struct Stage {
      SwizzledTile<kSpan, kPanelColumns> dy;
      Kept e, du;
      KeptSlice<T, kEntries> state[kSlices], change[kSlices];
      SpanDecays<kSpan> decays;

      /// After the last step, for each warp and distance.
      SUREKERN_DEVICE Block& handed(int row, int distance) {
        static_assert(sizeof e + sizeof du >= 32 * kBlocks * kBlocks * sizeof(Block));
        return reinterpret_cast<Block*>(e)[(row / 16 * kBlocks + distance) * 32 + threadIdx.x % 32];
      }
    };

    PairWork work;
    /// For q and k: f and 1 / n^2; and the inverse of the sum of squares, or 0 without `l2_norm`.
    alignas(16) float factors[2][kSpan], inverse_squares[2][kSpan];
    Keys keys[2];
    Stage stages[PairStages::kMost];
  };

  SUREKERN_DEVICE DeltaPairs(const GradientParams& params, const PairPlan& plan, Shared& shared)
      : params_(params), problem_(params.problem), plan_(plan), shared_(shared), work_(shared.work) {}

  SUREKERN_DEVICE void run() {
    const auto load = [&](int step, int stage) { start_copies(step, shared_.stages[stage]); };
#pragma unroll 1
    for (int which : {kQ, kK})
      start_span_copy<T>(shared_.keys[which], which == kQ ? problem_.q : problem_.k, work_, work_.group, 0,
                         problem_.state_size, plan_.copies_wide);
    end_copy_group();
    PairStages stages(plan_.stages, work_.steps, load);
    plan_.stages == 3 ? finish_copy_groups<2>() : plan_.stages == 2 ? finish_copy_groups<1>() : finish_copy_groups<0>();
    __syncthreads();
    find_factors();
    __syncthreads();
    start_pairs();
#pragma unroll 1
    for (int step = 0; step < work_.steps; ++step) {
      Stage& stage = shared_.stages[stages.next(load)];
      finds_dq_ ? add_panel<true>(step, stage) : add_panel<false>(step, stage);
    }
    finish();
  }

 private:
  using Stage = typename Shared::Stage;
  static constexpr int kQ = 0, kK = 1;

  SUREKERN_DEVICE Meeting meeting(int sign) const { return {row_, sign}; }
  SUREKERN_DEVICE int own_keys(int sign) const { return finds_dq_ && sign > 0 ? kQ : kK; }
  SUREKERN_DEVICE int other_keys(int sign) const { return !finds_dq_ && sign < 0 ? kQ : kK; }

  /// Calls `body(pairs, distance)`. The two sides share five places.
  template <int kSign, class Body>
  SUREKERN_DEVICE void for_each_pairs(Body body) {
#pragma unroll
    for (int distance = 0; distance < kBlocks; ++distance) {
      if (distance == 0 || meeting(kSign).template reaches<kSpan>(distance))
        body(pairs_[kSign > 0 ? distance : kBlocks - distance], distance);
    }
  }

  SUREKERN_DEVICE void start_copies(int step, Stage& stage) const {
    const int number = step / plan_.panels, head = work_.first_head + number;
    const int first = (step - number * plan_.panels) * kSlices, column = first * kSliceChannels;
    start_span_copy<T>(stage.dy, params_.gated, work_, head, column, lesser(problem_.head_size - column, kPanel),
                       plan_.copies_wide);
    const int64_t token = work_.index * problem_.length + work_.first;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int bytes = first + slice < params_.errors.slices ? work_.tokens * int(sizeof(KeptRow)) : 0;
      start_object_copy(stage.e[slice], params_.errors.at(head, first + slice, token), bytes);
      start_object_copy(stage.du[slice], params_.value_changes.at(head, first + slice, token), bytes);
    }
    start_object_copy(stage.decays, static_cast<const SpanDecays<kSpan>*>(params_.decays) + (work_.number * problem_.heads + head));
    if (work_.state) start_state_copy(stage.state, work_.state, params_.states.head_bytes, number, first);
    if (work_.change) start_state_copy(stage.change, work_.change, params_.states.head_bytes, number, first);
  }

  SUREKERN_DEVICE void find_factors() const {
    const int which = finds_dq_ ? kQ : kK;
    ByRow squares{};
#pragma unroll
    for (int entry = 0; entry < kEntries && problem_.l2_norm; entry += 16) {
      const auto own = InputBlock<T>::load(shared_.keys[which], row_, entry).elements;
#pragma unroll
      for (int i = 0; i < 8; ++i) squares.of[Block::half_of(i)] = fmaf(own[i], own[i], squares.of[Block::half_of(i)]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float root = problem_.l2_norm ? inverse_root(warp_sum(squares.of[half], 4) + kNormEpsilon) : 1;
      if (threadIdx.x % 4 != 0) continue;
      shared_.factors[which][row_ + Block::row(half)] = root * (finds_dq_ ? problem_.scale : root);
      shared_.inverse_squares[which][row_ + Block::row(half)] = problem_.l2_norm ? root * root : 0;
    }
  }

  SUREKERN_DEVICE void start_pairs() {
    const auto start = [&](int sign) {
      return [&, sign](Pairs& pairs, int distance) {
        const int own = own_keys(sign), other = other_keys(sign);
        const ByRow left_out = pairs.start<T, kEntries>(shared_.keys[own], shared_.keys[other], meeting(sign), distance);
        pairs.products = pairs.products * along_columns(shared_.factors[other] + meeting(sign).others(distance));
        if (sign > 0 || distance > 0) return;
        const ByRow factors = ByRow::load(shared_.factors[other] + row_);
        own_products_ = by_row([&](int half) { return left_out.of[half] * factors.of[half]; });
      };
    };
    for_each_pairs<1>(start(1));
    for_each_pairs<-1>(start(-1));
  }

  /// Of one meeting: each lane's part of the rows' sums, without the own tokens' weights and factors.
  struct Sums {
    ByRow through_state{}, all{}, with_itself{};
  };

  /// `own(slice, row)` and `other(slice, row)` load the two operands.
  template <int kSign, bool kWeighsOthers, class Own, class Other>
  SUREKERN_DEVICE Sums meet(Stage& stage, Own own, Other other, ByRow weights, bool meets_itself,
                            const KeptSlice<T, kEntries> (*state)[kSlices]) {
    const Meeting meeting = this->meeting(kSign);
    decltype(own(0, 0)) values[kSlices];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) values[slice] = own(slice, row_);
    Sums sums;
    for_each_pairs<kSign>([&](Pairs& pairs, int distance) {
      const int row = meeting.others(distance);
      Block dots[2];
      dots[0].clear(), dots[1].clear();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) add_outer(dots[slice % 2].values, values[slice], other(slice, row));
      Block both = block_of([&](int i) { return dots[0].values[i] + dots[1].values[i]; });
      if (distance == 0) sums.with_itself = ByRow::diagonal_of(both);
      if (kWeighsOthers) both = both * along_columns(stage.decays.weights + row);
      pairs.add(both, stage.decays.log_sums, meeting, distance, meets_itself, weights, sums.all);
    });
    if (!state) return sums;
    Like<T> rounded[kSlices];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if constexpr (sizeof(Like<T>) == sizeof values[0]) {
        rounded[slice] = values[slice];
      } else {
        rounded[slice] = values[slice].high;
      }
    }
    const ByRow to_state = meeting.to_state(stage.decays);
    const ByRow dots = gradient_.add_through_state(
        rounded, *state, by_row([&](int half) { return to_state.of[half] * weights.of[half]; }),
        shared_.keys[own_keys(kSign)], row_);
    sums.through_state = by_row([&](int half) { return to_state.of[half] * dots.of[half]; });
    sums.all = by_row([&](int half) { return sums.all.of[half] + sums.through_state.of[half]; });
    return sums;
  }

  template <bool kFindsDq>
  SUREKERN_DEVICE void add_panel(int step, Stage& stage) {
    const auto dy = [&](int slice, int row) { return InputBlock<T>::load(stage.dy, row, 16 * slice).widened(); };
    const auto e = [&](int slice, int row) { return load_kept_rows(stage.e[slice] + row); };
    const auto du = [&](int slice, int row) { return load_kept_rows(stage.du[slice] + row); };
    const ByRow betas = ByRow::load(stage.decays.weights + row_), negated{{-betas.of[0], -betas.of[1]}};
    const auto *state = work_.state ? &stage.state : nullptr, *change = work_.change ? &stage.change : nullptr;
    Sums earlier, later;
    if constexpr (kFindsDq) {
      earlier = meet<1, true>(stage, dy, e, {{1, 1}}, true, state);
      later = meet<-1, true>(stage, e, du, negated, false, nullptr);
    } else {
      earlier = meet<1, true>(stage, du, e, negated, false, state);
      later = meet<-1, false>(stage, e, dy, betas, true, change);
    }
    const ByRow of_q = ByRow::load(shared_.factors[kQ] + row_), of_k = ByRow::load(shared_.factors[kK] + row_);
    ByRow balance, direct;
    BlockTerms block{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float weight = betas.of[half] * of_k.of[half], added = kFindsDq ? -later.all.of[half] : later.all.of[half];
      balance.of[half] = (kFindsDq ? of_q.of[half] : -weight) * earlier.all.of[half] - weight * added;
      direct.of[half] = of_k.of[half] * (kFindsDq ? added : fmaf(later.with_itself.of[half], own_products_.of[half], added));
      block.crossing = fmaf(weight, later.through_state.of[half], block.crossing);
    }
    const float total = fast_exp2(stage.decays.log_sums[kSpan - 1]);
    if (state && change && total != 0) block.crossing += total * dot_of_states<kSlices>(stage.state, stage.change);
    store_terms<kSpan>(params_, plan_, work_, step, !kFindsDq, row_, balance, direct, block);
  }

  SUREKERN_DEVICE void finish() {
    Stage& stage = shared_.stages[0];
    __syncthreads();  // its last step is over
    if (finds_dq_) for_each_pairs<-1>([&](Pairs& pairs, int distance) { stage.handed(row_, distance) = pairs.sums; });
    __syncthreads();
    const auto add = [&](const Block& sums, int which, int row) {
      gradient_.add_pairs(sums * along_columns(shared_.factors[which] + row), shared_.keys[which], row);
    };
    for_each_pairs<1>([&](Pairs& pairs, int distance) { add(pairs.sums, kK, row_ - 16 * distance); });
    if (!finds_dq_) {
      for_each_pairs<-1>([&](Pairs& pairs, int distance) { add(pairs.sums, kQ, row_ + 16 * distance); });
#pragma unroll 1
      for (int row = row_; row < kSpan; row += 16) add(stage.handed(row_, (row - row_) / 16), kK, row);
    }
    const int own = finds_dq_ ? kQ : kK;
    gradient_.normalise(ByRow::load(shared_.factors[own] + row_), ByRow::load(shared_.inverse_squares[own] + row_),
                        shared_.keys[own], row_);
    gradient_.store(params_, plan_, work_, finds_dq_, row_);
  }

  const GradientParams& params_;
  const GradientProblem& problem_;
  const PairPlan& plan_;
  Shared& shared_;
  const PairWork& work_;
  const bool finds_dq_ = uniform(threadIdx.x / 32) < kBlocks;
  const int row_ = uniform(threadIdx.x / 32) % unsigned{kBlocks} * 16;
  Pairs pairs_[kBlocks + 1];
  /// f q . k of each own token with itself.
  ByRow own_products_;
  KeyGradient<T, kEntries> gradient_;
};

template <class Block>
__global__ void __launch_bounds__(kPairThreads, 1)
    delta_pairs_kernel(const __grid_constant__ GradientParams params, const __grid_constant__ PairPlan plan) {
  auto& shared = aligned_shared<typename Block::Shared>();
  wait_for_earlier_kernels();
  if (!__syncthreads_or(threadIdx.x == 0 && shared.work.find(params, plan, blockIdx.x))) return;
  Block(params, plan, shared).run();
}

template <class T, int kEntries, int kPanel = pair_panel(dtype_of<T>(), kEntries)>
Status launch_delta_pairs(const GradientParams& params, PairPlan& plan, const GpuFacts& gpu, Cuda cuda) {
  using Block = DeltaPairs<T, kEntries, kPanel>;
  const int bytes = choose_stages<typename Block::Shared>(plan, gpu);
  if constexpr (kEntries * kPanel > 64 * kPanelChannels) {
    if (bytes > gpu.shared_bytes_per_block) return launch_delta_pairs<T, kEntries, kPanel / 2>(params, plan, gpu, cuda);
  }
  plan.panels = ceil_div(params.problem.head_size, kPanel);
  return launch<delta_pairs_kernel<Block>>({params.spans * params.problem.groups * params.head_parts, kPairThreads, bytes},
                                           cuda, params, plan);
}

}  // namespace surekern::detail::scan
