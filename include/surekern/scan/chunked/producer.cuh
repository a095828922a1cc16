// The work on a chunk that all its channels share: copies, decays, and the matrices over its pairs of tokens.
#pragma once

#include "surekern/cuda/quad.cuh"
#include "surekern/scan/chunked/shared.cuh"

namespace surekern::detail::scan {

template <class Chunk>
class ChunkProducer {
 public:
  SUREKERN_DEVICE ChunkProducer(const ScanParams& params, const ChunkedPlan& plan,
                                ChunkedShared<Chunk>& shared)
      : params_(params),
        problem_(params.problem),
        plan_(plan),
        shared_(shared),
        work_(shared.work),
        warp_(uniform(threadIdx.x / 32) % kProducerWarps) {
    const int64_t first = work_.token_in<kWalk>(0);
    q_ = problem_.q.at<const T>(work_.index, first, work_.group);
    k_ = problem_.k.at<const T>(work_.index, first, work_.group);
    v_ = problem_.v.at<const T>(work_.index, first, work_.first_head, work_.first_column);
    if (warp_ != kDecaysWarp) return;
    load_scalars(0);
    const int head = threadIdx.x % 32;
    if (!kIsSelective || head >= Chunk::kMostHeads) return;
    shared_.rates[head] = finite_rate(problem_.A.real(head_at(head)));
    shared_.biases[head] = problem_.dt_bias ? problem_.dt_bias.real(head_at(head)) : 0;
    shared_.step_sums[head] = 0;
  }

  /// Before the round's barrier: the next chunk's tiles are then whole.
  SUREKERN_DEVICE void finish_next() const {
    plan_.stages == kMostStages ? finish_copy_groups<kMostStages - 3>()
                                : finish_copy_groups<kFewestStages - 3>();
  }

  SUREKERN_DEVICE void produce(const Round& round) {
    const int newest = round.chunk + plan_.stages - 1;
    if (work_.has(newest)) start_copies(shared_.stages[round.free_stage], work_.rows_of<kWalk>(newest));
    end_copy_group();
    if (warp_ == kDecaysWarp && work_.has(newest)) {
      find_decays(shared_.decays[round.free_stage], work_.rows_of<kWalk>(newest));
      load_scalars(newest + 1);
    }
    if (!work_.has(round.chunk + 1)) return;
    Chunk::prepare(shared_.prepared[(round.chunk + 1) & 1], shared_.scratch, shared_.stages[round.next_stage],
                   shared_.decays[round.next_stage], params_, warp_);
  }

  SUREKERN_DEVICE void store_step_sums() const {
    const int head = threadIdx.x % 32;
    if (kIsSelective && params_.finds_transitions && warp_ == kDecaysWarp && work_.first_column == 0 &&
        head < work_.heads)
      params_.schedule.step_sums[int64_t{work_.item} * problem_.heads + head_at(head)] =
          shared_.step_sums[head];
  }

 private:
  using T = typename Chunk::T;
  static constexpr bool kIsSelective = Chunk::kRule == Rule::selective;
  static constexpr Walk kWalk = Chunk::kWalk;
  static constexpr int kThreads = 32 * kProducerWarps;

  /// One that has little else to do.
  static constexpr int kDecaysWarp = !kIsSelective && kWalk == Walk::states ? 2 : 0;
  using Source = TokenRows<T, kWalk>;

  /// A block with one head has it twice.
  SUREKERN_DEVICE int head_at(int place) const { return work_.first_head + lesser(place, work_.heads - 1); }

  /// Each lane reads its token's, a round before it needs them.
  SUREKERN_DEVICE void load_scalars(int chunk) {
    const int64_t token = work_.token_in<kWalk>(int64_t{chunk} * kChunkTokens + threadIdx.x % 32);
    const bool is_token = uint64_t(token - work_.first) < uint64_t(work_.length);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Strided<3>& array = kIsSelective || i == 0 ? problem_.step : problem_.beta;
      const int64_t offset = array.offset(work_.index, token, head_at(i));
      scalars_[i] = array && is_token ? Unconverted::load(array.data, array.dtype, offset) : Unconverted{};
    }
    if constexpr (kIsSelective) reset_ = is_token ? problem_.reset_at(work_.index, token) : 0;
  }

  SUREKERN_DEVICE void find_decays(ChunkDecays* decays, Interval<int> rows) const {
    if constexpr (kIsSelective) {
      const int lane = threadIdx.x % 32;
      float steps[Chunk::kMostHeads];
#pragma unroll
      for (int head = 0; head < Chunk::kMostHeads; ++head)
        steps[head] = scalars_[head].value(problem_.step.dtype) + shared_.biases[head];
      step_sizes<GpuMath>(problem_, steps);
#pragma unroll
      for (int head = 0; head < Chunk::kMostHeads; ++head) steps[head] = rows.holds(lane) ? steps[head] : 0;
      ChunkDecays::fill<Chunk::kMostHeads, kWalk>(
          decays, steps, [&](int head) { return reset_ ? -kInfinity : steps[head] * shared_.rates[head]; });
      if (!params_.finds_transitions) return;
#pragma unroll
      for (int head = 0; head < Chunk::kMostHeads; ++head)
        steps[head] = warp_sum(reset_ ? kResetSteps : steps[head]);
      if (lane < Chunk::kMostHeads)
        shared_.step_sums[lane] += lane == 0 ? steps[0] : steps[Chunk::kMostHeads - 1];
    } else {
      const float beta = scalars_[1].value(problem_.beta.dtype);
      ChunkDecays::fill<1, kWalk>(decays, &beta, [&](int) { return scalars_[0].value(problem_.step.dtype); });
    }
  }

  SUREKERN_DEVICE void start_copies(typename ChunkedShared<Chunk>::Tiles& tiles, Interval<int> rows) {
    const int thread = threadIdx.x % kThreads,
              columns = lesser(problem_.head_size - work_.first_column, work_.columns);
    const auto fill_all = [&](auto fill) {
      fill(tiles.k, Source{problem_.k, k_}, problem_.state_size);
      if (finds_outputs<kWalk>(params_) || Chunk::kStateNeedsQ)
        fill(tiles.q, Source{problem_.q, q_}, problem_.state_size);
      fill(tiles.v[0], Source{problem_.v, v_}, columns);
      if constexpr (Chunk::kChannels > kPanelColumns) {
        const bool is_a_head = work_.heads == 2;
        const T* const rest =
            v_ + (is_a_head ? problem_.v.strides[2] : kPanelColumns * problem_.v.strides[3]);
        fill(tiles.v[1], Source{problem_.v, rest}, is_a_head ? columns : columns - kPanelColumns);
      }
    };
    if (plan_.copies_wide) {
      fill_all([&](auto& tile, Source source, int size) {
        start_copying_rows<kThreads, true>(tile, source, 0, {rows.begin, rows.end, size}, thread);
      });
    } else {
      fill_all([&](auto& tile, Source source, int size) {
        gather_rows<kThreads, T>(tile, source, 0, {rows.begin, rows.end, size}, thread);
      });
    }
    constexpr int kStep = direction_of(kWalk) * kChunkTokens;
    q_ += kStep * problem_.q.strides[1];
    k_ += kStep * problem_.k.strides[1];
    v_ += kStep * problem_.v.strides[1];
  }

  const ScanParams& params_;
  const ScanProblem& problem_;
  const ChunkedPlan& plan_;
  ChunkedShared<Chunk>& shared_;
  const ChunkedWork& work_;
  const int warp_;
  /// At the next chunk to copy.
  const T *q_, *k_, *v_;
  /// Each head's dt, or g and beta.
  Unconverted scalars_[2];
  uint32_t reset_ = 0;
};

}  // namespace surekern::detail::scan
