// The selective scan's pair kernel: see pairs.cuh. Of two neighbouring blocks, one finds a span's dq and the other
// its dk. They read the same arrays, which come from memory once.
#pragma once

#include "surekern/scan/backward/chunked/pairs.cuh"

namespace surekern::detail::scan {

template <class T, int kEntries>
class SelectivePairs {
 public:
  static constexpr int kSpan = span_of(Rule::selective), kBlocks = kSpan / 16;
  static constexpr int kPanel = pair_panel(dtype_of<T>(), kEntries), kSlices = kPanel / kSliceChannels;
  using Keys = SwizzledTile<kSpan, kEntries>;

  struct Shared {
    struct Stage {
      /// dy and x, or the reverse. In the first and the last step, the other tokens' keys lie here.
      SwizzledTile<kSpan, kPanelColumns> own, other;
      /// Each block takes half of the dot product of the two states.
      KeptSlice<T, kEntries> state[kSlices], opposite[kSlices / 2];
      SpanDecays<kSpan> decays;

      SUREKERN_DEVICE Keys& keys() { return reinterpret_cast<Keys&>(own); }
    };

    PairWork work;
    Keys keys;
    Stage stages[PairStages::kMost];
  };

  SUREKERN_DEVICE SelectivePairs(const GradientParams& params, const PairPlan& plan, Shared& shared)
      : params_(params), problem_(params.problem), plan_(plan), shared_(shared), work_(shared.work) {}

  SUREKERN_DEVICE void run() {
    const auto load = [&](int step, int stage) { start_copies(step - 1, shared_.stages[stage]); };
    start_keys_copy(shared_.keys, finds_dq());
    PairStages stages(plan_.stages, work_.steps + 2, load);
    Keys& others = shared_.stages[stages.next(load)].keys();
    for_each_pairs([&](int distance) {
      const ByRow left_out = pairs_[distance].template start<T, kEntries>(shared_.keys, others, meeting(), distance);
      if (distance == 0) own_products_ = left_out;
    });
#pragma unroll 1
    for (int step = 0; step < work_.steps; ++step) add_panel(step, shared_.stages[stages.next(load)]);
    Keys& again = shared_.stages[stages.next(load)].keys();
    for_each_pairs([&](int distance) { gradient_.add_pairs(pairs_[distance].sums, again, meeting().others(distance)); });
    gradient_.store(params_, plan_, work_, finds_dq(), meeting().row);
  }

 private:
  using Stage = typename Shared::Stage;

  static SUREKERN_DEVICE bool finds_dq() { return blockIdx.x % 2 == 0; }

  /// Warps w and w + 4 share a scheduler, and together meet nine blocks.
  static SUREKERN_DEVICE Meeting meeting() {
    const int warp = fresh_thread_number() / 32;
    return {16 * (warp < 4 ? warp : 11 - warp), finds_dq() ? 1 : -1};
  }

  template <class Body>
  SUREKERN_DEVICE void for_each_pairs(Body body) const {
#pragma unroll
    for (int distance = 0; distance < kBlocks; ++distance) {
      if (distance < reach_) body(distance);
    }
  }

  SUREKERN_DEVICE const char* state_of(bool is_earlier) const { return is_earlier ? work_.state : work_.change; }

  SUREKERN_DEVICE void start_keys_copy(Keys& keys, bool is_q) const {
    start_span_copy<T>(keys, is_q ? problem_.q : problem_.k, work_, work_.group, 0, problem_.state_size, plan_.copies_wide);
  }

  SUREKERN_DEVICE void start_copies(int step, Stage& stage) const {
    if (unsigned(step) >= unsigned(work_.steps)) return start_keys_copy(stage.keys(), !finds_dq());
    const int number = plan_.panels == 1 ? step : step / plan_.panels, head = work_.first_head + number;
    const int panel = step - number * plan_.panels, column = panel * kPanel;
    const int columns = lesser(problem_.head_size - column, kPanel);
    start_span_copy<T>(finds_dq() ? stage.own : stage.other, params_.gated, work_, head, column, columns, plan_.copies_wide);
    start_span_copy<T>(finds_dq() ? stage.other : stage.own, problem_.v, work_, head, column, columns, plan_.copies_wide);
    start_object_copy(stage.decays, static_cast<const SpanDecays<kSpan>*>(params_.decays) + (work_.number * problem_.heads + head));
    const char *state = state_of(finds_dq()), *opposite = state_of(!finds_dq());
    if (state) start_state_copy(stage.state, state, params_.states.head_bytes, number, panel * kSlices);
    if (state && opposite)
      start_state_copy(stage.opposite, opposite, params_.states.head_bytes, number, panel * kSlices + own_half());
  }

  static SUREKERN_DEVICE int own_half() { return finds_dq() ? 0 : kSlices / 2; }

  SUREKERN_DEVICE void add_panel(int step, Stage& stage) {
    const Meeting meeting = this->meeting();
    const SpanDecays<kSpan>& decays = stage.decays;
    const ByRow weights = finds_dq() ? ByRow{{1, 1}} : ByRow::load(decays.weights + meeting.row);
    InputBlock<T> own[kSlices];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) own[slice] = InputBlock<T>::load(stage.own, meeting.row, 16 * slice);

    ByRow sums{};
    BlockTerms block{};
    if (state_of(finds_dq())) {
      Like<T> values[kSlices];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) values[slice] = own[slice].widened();
      const ByRow to_state = meeting.to_state(decays);
      const ByRow factors = by_row([&](int half) { return to_state.of[half] * weights.of[half]; });
      const ByRow dots = gradient_.add_through_state(values, stage.state, factors, shared_.keys, meeting.row);
      sums = by_row([&](int half) { return to_state.of[half] * dots.of[half]; });
      if (!finds_dq()) block.crossing = factors.of[0] * dots.of[0] + factors.of[1] * dots.of[1];
      const float total = fast_exp2(decays.log_sums[kSpan - 1]);
      if (state_of(!finds_dq()) && total != 0)
        block.crossing += total * dot_of_states<kSlices / 2>(stage.state + own_half(), stage.opposite);
    }
    ByRow with_itself;
    for_each_pairs([&](int distance) {
      Block dots;
      dots.clear();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        add_input_product(dots, own[slice], stage.other, meeting.others(distance), 16 * slice);
      if (distance == 0) with_itself = ByRow::diagonal_of(dots);
      if (finds_dq()) dots = dots * along_columns(decays.weights + meeting.others(distance));
      pairs_[distance].add(dots, decays.log_sums, meeting, distance, true, weights, sums);
    });
    block.skipped = finds_dq() ? 0 : with_itself.of[0] + with_itself.of[1];
    store_terms<kSpan>(
        params_, plan_, work_, step, !finds_dq(), meeting.row,
        by_row([&](int half) { return meeting.sign * weights.of[half] * sums.of[half]; }),
        by_row([&](int half) { return finds_dq() ? 0 : fmaf(with_itself.of[half], own_products_.of[half], sums.of[half]); }),
        block);
  }

  const GradientParams& params_;
  const GradientProblem& problem_;
  const PairPlan& plan_;
  Shared& shared_;
  const PairWork& work_;
  /// The blocks that the warp meets. It always meets its own.
  const int reach_ = 1 + uniform(finds_dq() ? meeting().row / 16 : kBlocks - 1 - meeting().row / 16) % unsigned{kBlocks};
  Pairs pairs_[kBlocks];
  ByRow own_products_;
  KeyGradient<T, kEntries> gradient_;
};

template <class T, int kEntries>
__global__ void __launch_bounds__(kPairThreads, 1)
    selective_pairs_kernel(const __grid_constant__ GradientParams params, const __grid_constant__ PairPlan plan) {
  auto& shared = aligned_shared<typename SelectivePairs<T, kEntries>::Shared>();
  wait_for_earlier_kernels();
  if (!__syncthreads_or(threadIdx.x == 0 && shared.work.find(params, plan, blockIdx.x / 2))) return;
  SelectivePairs<T, kEntries>(params, plan, shared).run();
}

template <class T, int kEntries>
Status launch_selective_pairs(const GradientParams& params, PairPlan& plan, const GpuFacts& gpu, Cuda cuda) {
  const int bytes = choose_stages<typename SelectivePairs<T, kEntries>::Shared>(plan, gpu);
  return launch<selective_pairs_kernel<T, kEntries>>(
      {2 * params.spans * params.problem.groups * params.head_parts, kPairThreads, bytes}, cuda, params, plan);
}

}  // namespace surekern::detail::scan
