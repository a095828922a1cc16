// The selective scan's pair kernel: see pairs.cuh. Of two neighbouring blocks, one finds a span's dq and the
// other its dk. They read the same arrays, which come from memory once. The two have one form: a warp meets
// the tokens on one side of its own, and the state beyond.
#pragma once

#include "surekern/scan/backward/chunked/pairs.cuh"

namespace surekern::detail::scan {

/// For a block on the diagonal: by how much each value's row is past its column.
struct Ahead {
  int first = Block::row(0) - Block::first_column();

  SUREKERN_DEVICE int operator()(int value) const {
    return first + 8 * Block::half_of(value) - Block::column_of(value);
  }
};

/// A warp's 16 tokens, and the side of them that it meets.
struct Meeting {
  /// The first of its own.
  int row;
  /// 1 if the others are earlier, and -1 if they are later.
  int sign;

  SUREKERN_DEVICE int others(int distance) const { return row - 16 * sign * distance; }
};

template <class T, int kEntries, int kPanel>
class SelectivePairs {
 public:
  static constexpr int kSpan = span_of(Rule::selective), kBlocks = kSpan / 16,
                       kSlices = kPanel / kSliceChannels;
  using Keys = SwizzledTile<kSpan, kEntries>;
  using Slice = KeptSlice<T, kEntries>;

  struct Shared {
    struct Panel {
      /// The own tokens' values, and then the others': dy and x, or the reverse.
      SwizzledTile<kSpan, 2 * kPanel> values;
      Slice state[kSlices];
      SpanDecays<kSpan> decays;
    };
    union Stage {
      Panel panel;
      /// The other tokens', in the first and the last step.
      Keys keys;
    };

    PairWork work;
    int steps;
    /// At the block's first head: the own values and the others, their states, and the decays.
    Strided<4> values[2];
    const char* states[2];
    const SpanDecays<kSpan>* decays;
    PairTerms<kSpan>* terms;
    /// q . k, for the blocks off the diagonal. Each lane reads what it wrote.
    float4 products[kBlocks * (kBlocks - 1) / 2][2][32];
    Keys keys;
    Stage stages[PairStages::kMost];

    SUREKERN_DEVICE bool find(const GradientParams& params, const PairPlan& plan) {
      work = params.works[blockIdx.x / 2];
      steps = work.heads * plan.panels;
      for (int other = 0; other < 2; ++other) {
        values[other] = finds_dq() != other ? params.gated : params.problem.v;
        values[other].data = values[other].template at<T>(work.index, work.first, work.first_head);
        states[other] = finds_dq() != other ? work.state : work.change;
      }
      const int64_t head = work.number * params.problem.heads + work.first_head;
      decays = static_cast<const SpanDecays<kSpan>*>(params.decays) + head;
      terms = static_cast<PairTerms<kSpan>*>(params.terms) + head * 2 * plan.panels + !finds_dq();
      return steps > 0;
    }
  };

  SUREKERN_DEVICE SelectivePairs(const GradientParams& params, const PairPlan& plan, Shared& shared)
      : params_(params), problem_(params.problem), plan_(plan), shared_(shared), work_(shared.work) {}

  SUREKERN_DEVICE void run() {
    const auto load = [&](int step, int stage) { start_copies(step - 1, shared_.stages[stage]); };
    if (threadIdx.x < kCopyThreads) start_keys_copy<T>(shared_.keys, problem_, plan_, work_, finds_dq());
    PairStages stages(plan_.stages, shared_.steps + 2, load);
    Keys& others = shared_.stages[stages.next(load)].keys;
    for_each_pairs([&](int distance) { start_pairs(others, distance); });
#pragma unroll 1
    for (int step = 0; step < shared_.steps; ++step) add_panel(step, shared_.stages[stages.next(load)].panel);
    Keys& again = shared_.stages[stages.next(load)].keys;
    for_each_pairs([&](int distance) {
      gradient_.add_pairs(Fine::of(weights_[distance].values), again, meeting().others(distance));
    });
    gradient_.store(params_, plan_, work_, finds_dq(), meeting().row);
  }

 private:
  using Stage = typename Shared::Stage;
  using Panel = typename Shared::Panel;

  static SUREKERN_DEVICE bool finds_dq() { return blockIdx.x % 2 == 0; }

  /// The blocks that a warp meets besides its own. Warps w and w + 4 share a scheduler, and together have
  /// seven.
  static SUREKERN_DEVICE int other_blocks() {
    const int warp = fresh_thread_number() / 32;
    return warp < 4 ? warp : 11 - warp;
  }
  static SUREKERN_DEVICE Meeting meeting() {
    return {16 * (finds_dq() ? other_blocks() : kBlocks - 1 - other_blocks()), finds_dq() ? 1 : -1};
  }

  template <class Body>
  SUREKERN_DEVICE void for_each_pairs(Body body) const {
#pragma unroll
    for (int distance = 0; distance < kBlocks; ++distance) {
      if (distance < reach_) body(distance);
    }
  }

  SUREKERN_DEVICE void start_copies(int step, Stage& stage) {
    if (unsigned(step) >= unsigned(shared_.steps))
      return start_keys_copy<T>(stage.keys, problem_, plan_, work_, !finds_dq());
    const int head = loaded_.head, panel = loaded_.panel;
    loaded_.advance(plan_.panels);
    const int column = panel * kPanel, columns = lesser(problem_.head_size - column, kPanel);
    const auto start = [&](auto& tile, bool is_other, int skipped) {
      const Strided<4>& array = shared_.values[is_other];
      start_span_copy(tile, array, array.at<const T>(0, 0, head, column - skipped), work_.tokens,
                      skipped + columns, plan_.copies_wide);
    };
    auto& values = stage.panel.values;
    if constexpr (kPanel == kPanelColumns) {
      start(values.template columns<kPanel>(0), false, 0);
      start(values.template columns<kPanel>(kPanel), true, 0);
    } else {
      // A thread keeps to one chunk of the rows, and so to one array.
      const bool is_other = fresh_thread_number() % 8 >= 4;
      start(values, is_other, is_other ? kPanel : 0);
    }
    start_object_copy(stage.panel.decays, shared_.decays + head);
    if (shared_.states[0])
      start_state_copy(stage.panel.state, shared_.states[0], params_.states.head_bytes, head,
                       panel * kSlices);
  }

  static SUREKERN_DEVICE int own_half() { return finds_dq() ? 0 : kSlices / 2; }

  SUREKERN_DEVICE float4& far_products(int distance, int half) const {
    const int further = kBlocks - 1 - distance;
    return shared_
        .products[further * (further + 1) / 2 + (reach_ - 1 - distance)][half][fresh_thread_number() % 32];
  }

  SUREKERN_DEVICE Block products_at(int distance) const {
    if (distance == 0) return near_products_;
    const float4 low = far_products(distance, 0), high = far_products(distance, 1);
    return {{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}};
  }

  SUREKERN_DEVICE void start_pairs(Keys& others, int distance) {
    const Meeting meeting = this->meeting();
    Block products;
    weights_[distance].clear(), products.clear();
    float* const values = products.values;
#pragma unroll
    for (int entry = 0; entry < kEntries; entry += 16)
      add_input_product(values, InputBlock<T>::load(shared_.keys, meeting.row, entry), others,
                        meeting.others(distance), entry);
    if (distance == 0) {
      own_products_ = ByRow::diagonal_of(products);
      const Ahead ahead;
      near_products_ = block_of([&](int i) { return ahead(i) == 0 ? 0 : values[i]; });
    } else {
      far_products(distance, 0) = {values[0], values[1], values[2], values[3]};
      far_products(distance, 1) = {values[4], values[5], values[6], values[7]};
    }
  }

  /// `dots` are the pairs' dy . x, times the others' weights. Adds their G q . k to `row_sums`, without the
  /// own tokens' weights.
  SUREKERN_DEVICE void add_pairs(const Block& dots, const SpanDecays<kSpan>& decays, Meeting meeting,
                                 int distance, ByRow own_weights, ByRow& row_sums) {
    const float sign = float(meeting.sign);
    const Ahead ahead = distance == 0 ? Ahead{} : Ahead{0};
    const ByRow own = ByRow::load(decays.log_sums + meeting.row);
    const Block others = along_columns(decays.log_sums + meeting.others(distance)),
                products = products_at(distance);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool is_met = distance > 0 || meeting.sign * ahead(i) >= 0;
      const float decayed =
          is_met ? dots.values[i] * fast_exp2(fmaf(-sign, others.values[i], sign * own.at(i))) : 0;
      weights_[distance].values[i] = fmaf(decayed, own_weights.at(i), weights_[distance].values[i]);
      row_sums.of[Block::half_of(i)] = fmaf(decayed, products.values[i], row_sums.of[Block::half_of(i)]);
    }
  }

  SUREKERN_DEVICE void add_panel(int step, Panel& stage) {
    const Meeting meeting = this->meeting();
    const SpanDecays<kSpan>& decays = stage.decays;
    const ByRow weights = finds_dq() ? ByRow{{1, 1}} : ByRow::load(decays.weights + meeting.row);

    // `left_out` is what belongs to the direct term alone.
    ByRow sums{}, left_out{};
    float crossing = 0;
    if (shared_.states[0]) {
      // Each block takes half of the dot product of the two states.
      const float total = fast_exp2(decays.log_sums[kSpan - 1]);
      const bool meets_opposite = threadIdx.x < kCopyThreads && shared_.states[1] && total != 0;
      const int first = used_.panel * kSlices + own_half();
      const StatePart<Slice, kSlices / 2> opposite(
          reinterpret_cast<const Slice*>(shared_.states[1] + used_.head * params_.states.head_bytes) + first,
          meets_opposite ? ceil_div(problem_.head_size, kSliceChannels) - first : 0);
      const ByRow to_state = decays_to_state(decays, meeting.row, finds_dq());
      const ByRow factors = by_row([&](int half) { return to_state.of[half] * weights.of[half]; });
      const ByRow dots = through_state(stage, factors, meeting.row);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float term = to_state.of[half] * dots.of[half];
        const bool counts = finds_dq() || work_.has_successor(meeting.row + Block::row(half));
        sums.of[half] = counts ? term : 0;
        left_out.of[half] = counts ? 0 : term;
        if (!finds_dq()) crossing = fmaf(weights.of[half], sums.of[half], crossing);
      }
      if (meets_opposite) crossing = fmaf(total, opposite.dot(stage.state + own_half()), crossing);
    }
    InputBlock<T> own[kSlices];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      own[slice] = InputBlock<T>::load(stage.values, meeting.row, 16 * slice);
    used_.advance(plan_.panels);
    PairTerms<kSpan>& terms = shared_.terms[2 * step];
    for_each_pairs([&](int distance) {
      Block dots;
      dots.clear();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        add_input_product(dots.values, own[slice], stage.values, meeting.others(distance),
                          kPanel + 16 * slice);
      if (distance == 0) {
        const ByRow diagonal = ByRow::diagonal_of(dots);
        left_out = by_row(
            [&](int half) { return fmaf(diagonal.of[half], own_products_.of[half], left_out.of[half]); });
        store_block_terms(terms.blocks[meeting.row / 16], crossing,
                          finds_dq() ? 0 : diagonal.of[0] + diagonal.of[1]);
      }
      if (finds_dq()) dots = dots * along_columns(decays.weights + meeting.others(distance));
      add_pairs(dots, decays, meeting, distance, weights, sums);
    });
    const auto balance = [&](int half) { return meeting.sign * weights.of[half] * sums.of[half]; };
    const auto direct = [&](int half) { return finds_dq() ? 0 : sums.of[half] + left_out.of[half]; };
    const int lane = fresh_thread_number() % 4;
    TokenTerms& token = terms.tokens[meeting.row + Block::row(lane / 2)];
    *(lane % 2 ? &token.direct : &token.balance) =
        sum_one_each({balance(0), direct(0), balance(1), direct(1)}, 1);
  }

  SUREKERN_DEVICE ByRow through_state(Panel& stage, ByRow factors, int row) {
    Like<T> values[kSlices];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      values[slice] = InputBlock<T>::load(stage.values, row, 16 * slice).widened();
    ByRow dots{};
#pragma unroll
    for (int entry = 0; entry < kEntries; entry += 16) {
      // The branch also keeps the compiler from starting more products than registers hold.
      if (entry > 0 && entry % 32 == 0 && entry >= problem_.state_size) break;
      Block product;
      product.clear();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        add_outer(product.values, values[slice], stage.state[slice].load_transposed(entry));
      gradient_.add_through_state(product.values, entry, factors, shared_.keys, row, dots);
    }
    return dots;
  }

  static SUREKERN_DEVICE void store_block_terms(BlockTerms& terms, float crossing, float skipped) {
    const float sum = warp_sum(sum_one_each(crossing, skipped, 16), 16);
    const int lane = fresh_thread_number() % 32;
    if (lane % 16 == 0) *(lane ? &terms.skipped : &terms.crossing) = sum;
  }

  const GradientParams& params_;
  const GradientProblem& problem_;
  const PairPlan& plan_;
  Shared& shared_;
  const PairWork& work_;
  /// The blocks that the warp meets. It always meets its own.
  const int reach_ = 1 + uniform(other_blocks()) % unsigned{kBlocks};
  /// For each, G so far.
  Block weights_[kBlocks];
  /// q . k in the own block, and apart from it that of each token with itself.
  Block near_products_;
  ByRow own_products_;
  PanelPlace loaded_, used_;
  KeyGradient<T, kEntries> gradient_;
};

template <class T, int kEntries, int kPanel>
__global__ void __launch_bounds__(kPairThreads, 1)
    selective_pairs_kernel(const __grid_constant__ GradientParams params,
                           const __grid_constant__ PairPlan plan) {
  using Pairs = SelectivePairs<T, kEntries, kPanel>;
  auto& shared = *held_in_register(&aligned_shared<typename Pairs::Shared>());
  wait_for_earlier_kernels();
  if (__syncthreads_or(threadIdx.x == 0 && shared.find(params, plan))) Pairs(params, plan, shared).run();
}

/// Sets the plan's panels.
template <class T, int kEntries, int kPanel = pair_panel(dtype_of<T>())>
Status launch_selective_pairs(const GradientParams& params, PairPlan& plan, const GpuFacts& gpu, Cuda cuda) {
  const int bytes = choose_stages<typename SelectivePairs<T, kEntries, kPanel>::Shared>(plan, gpu);
  if constexpr (kEntries > 64 && kPanel == kPanelChannels) {
    if (bytes > gpu.shared_bytes_per_block)
      return launch_selective_pairs<T, kEntries, kPanel / 2>(params, plan, gpu, cuda);
  }
  plan.panels = ceil_div(params.problem.head_size, kPanel);
  return launch<selective_pairs_kernel<T, kEntries, kPanel>>({2 * params.pair_items(), kPairThreads, bytes},
                                                             cuda, params, plan);
}

}  // namespace surekern::detail::scan
