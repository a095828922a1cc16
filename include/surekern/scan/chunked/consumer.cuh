// A warp's own channels: their state, and their outputs.
#pragma once

#include "surekern/cuda/accumulator_rows.cuh"
#include "surekern/cuda/l2.cuh"
#include "surekern/scan/chunked/shared.cuh"

namespace surekern::detail::scan {

template <class Chunk>
class ChunkConsumer {
 public:
  SUREKERN_DEVICE ChunkConsumer(const ScanParams& params, const ChunkedPlan& plan,
                                ChunkedShared<Chunk>& shared)
      : params_(params), problem_(params.problem), plan_(plan), shared_(shared), work_(shared.work) {
    const int head = work_.first_head + head_in_block(), column = own_column(), lane = threadIdx.x % 32;
    has_channels_ = uniform(head_in_block() < work_.heads && column < work_.first_column + work_.columns);
    columns_ = problem_.head_size - column;
    out_ = problem_.out.at<T>(work_.index, work_.first + Block::row(0), head, column);
    state_.start([&](int channel, int entry) {
      return kIsSelective ? 0 : empty_state(problem_, column + channel, entry);
    });
    if (!has_channels_) return;
    if (work_.from)
      state_.start_loading(work_.from, work_.from.offset(work_.row, head, column), columns_,
                           problem_.state_size);
    if (kIsSelective && problem_.D && lane < kChannels)
      shared_.skips[first_channel() + lane] = lane < columns_ ? problem_.D.real(head, column + lane) : 0;
  }

  SUREKERN_DEVICE bool has_channels() const { return has_channels_; }
  SUREKERN_DEVICE void wait_for_state() {
    state_.finish_loading(work_.from && work_.from.dtype != DType::float32);
  }

  SUREKERN_DEVICE void consume(const Round& round) {
    auto& tiles = shared_.stages[round.stage];
    const ValueColumns<T> v{tiles.v[first_channel() / kPanelColumns], int(first_channel() % kPanelColumns)};
    Chunk::advance(state_, shared_.prepared[round.chunk & 1], tiles, v,
                   shared_.decays[round.stage][head_in_block()], head_in_block(), params_, [&](Outputs& y) {
                     const int tokens = work_.tokens_in(round.chunk) - Block::row(0);
                     if (kIsSelective && problem_.D) add_skips(y, v);
                     if (kIsSelective && problem_.gate) apply_gates(y, round, tokens);
                     store_outputs(y, tokens);
                   });
  }

  SUREKERN_DEVICE void store_state() {
    if (!work_.to) return;
    const int64_t offset = work_.to.offset(work_.row_out, work_.first_head + head_in_block(), own_column());
    state_.store(work_.to, offset, params_.columns() - own_column(), problem_.state_size);
  }

 private:
  using T = typename Chunk::T;
  static constexpr bool kIsSelective = Chunk::kRule == Rule::selective;
  static constexpr int kSlices = Chunk::kSlices, kChannels = kSlices * kSliceChannels;
  /// Each as (t, channel).
  using Outputs = Block[kHalves][kSlices];

  /// In the block.
  static SUREKERN_DEVICE unsigned first_channel() { return fresh_thread_number() / 32 * kChannels; }
  SUREKERN_DEVICE bool pairs_heads() const { return Chunk::kMostHeads == 2 && plan_.block_heads == 2; }
  SUREKERN_DEVICE int head_in_block() const { return pairs_heads() ? first_channel() / kPanelColumns : 0; }
  SUREKERN_DEVICE int own_column() const {
    return work_.first_column + first_channel() - kPanelColumns * head_in_block();
  }

  SUREKERN_DEVICE void add_skips(Outputs& y, ValueColumns<T> v) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const Block skips = along_columns(shared_.skips + first_channel() + kSliceChannels * slice);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const Fragment<T> x = v.by_token(half, slice);
        y[half][slice] =
            block_of([&](int i) { return fmaf(skips.values[i], x[i], y[half][slice].values[i]); });
      }
    }
  }

  SUREKERN_DEVICE void apply_gates(Outputs& y, const Round& round, int tokens) const {
    const Strided<4>& gate = problem_.gate;
    const T* row =
        gate.at<const T>(work_.index, work_.first + int64_t{round.chunk} * kChunkTokens + Block::row(0),
                         work_.first_head + head_in_block(), own_column() + Block::first_column());
    const int columns = columns_ - Block::first_column();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      T gates[2][4 * kSlices] = {};
#pragma unroll
      for (int lower = 0; lower < 2; ++lower, row = computed_here(row + 8 * gate.strides[1])) {
        const int token = 16 * half + 8 * lower;
        if (round.chunk + 2 < work_.chunks && columns > 0)
          prefetch_to_l2(row + kChunkTokens * gate.strides[1]);
#pragma unroll
        for (int i = 0; i < 4 * kSlices; ++i) {
          const int column = i / 2 * 8 + i % 2;
          if (token < tokens && column < columns) gates[lower][i] = row[column * gate.strides[3]];
        }
      }
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        y[half][slice] = y[half][slice] * block_of([&](int i) {
                           return silu(to_float(gates[Block::half_of(i)][4 * slice + i / 4 * 2 + i % 2]));
                         });
      }
    }
  }

  SUREKERN_DEVICE void store_outputs(const Outputs& y, int tokens) {
    const auto for_each_row = [&](auto store) {
#pragma unroll
      for (int row = 0; row < 2 * kHalves; ++row, out_ += 8 * problem_.out.strides[1]) {
        store(8 * row < tokens ? columns_ : 0, [&](int eight) {
          const float* const pair = y[row / 2][eight / 2].values + eight % 2 * 4 + row % 2 * 2;
          return pack_pair<T>(pair[0], pair[1]);
        });
      }
    };
    if (plan_.stores_wide) {
      for_each_row([&](int count, auto word) { store_row_wide<kChannels>(out_, count, word); });
    } else {
      for_each_row([&](int count, auto word) {
        store_row_narrow<kChannels>(out_, problem_.out.strides[3], count, word);
      });
    }
  }

  const ScanParams& params_;
  const ScanProblem& problem_;
  const ChunkedPlan& plan_;
  ChunkedShared<Chunk>& shared_;
  const ChunkedWork& work_;
  bool has_channels_;
  /// Of the head, from the warp's first on.
  int columns_;
  /// At the thread's next row.
  T* out_;
  WarpState<T, Chunk::kEntries, kSlices> state_;
};

}  // namespace surekern::detail::scan
