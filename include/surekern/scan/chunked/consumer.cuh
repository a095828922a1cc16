// A warp's own channels: their state, and their outputs.
#pragma once

#include "surekern/cuda/accumulator_rows.cuh"
#include "surekern/cuda/l2.cuh"
#include "surekern/scan/chunked/kept.cuh"
#include "surekern/scan/chunked/shared.cuh"
#include "surekern/scan/chunked/state.cuh"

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
    out_ = problem_.out.at<T>(work_.index, work_.token_in<kWalk>(Block::row(0)), head, column);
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
    if constexpr (kWalk != Walk::scan) keep_state(round.chunk);
    const auto own_rows = [&] { return work_.rows_of<kWalk>(round.chunk).shifted(-Block::row(0)); };
    const auto emit = [&](Outputs& y) {
      const Interval<int> rows = own_rows();
      if (kIsSelective && problem_.D) add_skips(y, v);
      if (kIsSelective && problem_.gate) apply_gates(y, round, rows.end);
      store_outputs(y, rows);
    };
    const auto keep = [&](const Block& values, int half) {
      keep_values(values, round.chunk, half, own_rows());
    };
    Chunk::advance(state_, shared_.prepared[round.chunk & 1], tiles, v,
                   shared_.decays[round.stage][head_in_block()], head_in_block(), params_, emit, keep);
  }

  SUREKERN_DEVICE void store_state() {
    if (!work_.to) return;
    const int64_t offset = work_.to.offset(work_.row_out, work_.first_head + head_in_block(), own_column());
    state_.store(work_.to, offset, params_.columns() - own_column(), problem_.state_size);
  }

 private:
  using T = typename Chunk::T;
  static constexpr bool kIsSelective = Chunk::kRule == Rule::selective;
  static constexpr Walk kWalk = Chunk::kWalk;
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

  /// `rows` are counted from the thread's first.
  static SUREKERN_DEVICE bool has_token(Interval<int> rows, int row) {
    return kWalk == Walk::changes ? row >= rows.begin : row < rows.end;
  }

  /// Before a chunk, if a span begins with it. A state of zeros at a sequence's end is not kept.
  SUREKERN_DEVICE void keep_state(int chunk) const {
    const Boundaries& kept = params_.trail.states;
    const int chunks_before = kWalk == Walk::changes ? work_.chunks - chunk : chunk;
    const bool is_edge = chunk == 0 && work_.is_first;
    if (is_edge ? !work_.reads_state : chunks_before % (span_of(Chunk::kRule) / kChunkTokens) != 0) return;
    if (params_.finds_transitions) return;
    const int head = work_.first_head + head_in_block();
    char* const slot =
        is_edge ? kept.at_edge(work_.sequence, head)
                : kept.inside(work_.index, work_.first + int64_t{chunks_before} * kChunkTokens, head);
    auto* const slices =
        reinterpret_cast<KeptSlice<T, Chunk::kEntries>*>(slot) + own_column() / kSliceChannels;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (kSliceChannels * slice < columns_) slices[slice].store(state_.entries_from(slice, 0));
    }
  }

  /// `values` is a half's (t, channel).
  SUREKERN_DEVICE void keep_values(const Block& values, int chunk, int half, Interval<int> rows) const {
    const int64_t token = work_.token_in<kWalk>(int64_t{chunk} * kChunkTokens + 16 * half + Block::row(0));
    KeptRow* const first = params_.trail.values.at(work_.first_head, unsigned(own_column()) / kSliceChannels,
                                                   work_.index * problem_.length + token);
    store_strips(values.values, first, params_.trail.values.tokens, direction_of(kWalk) * 8,
                 has_token(rows, 16 * half), has_token(rows, 16 * half + 8));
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

  /// Under `Walk::states`, y becomes the gate's gradient.
  SUREKERN_DEVICE void apply_gates(Outputs& y, const Round& round, int tokens) const {
    if constexpr (kWalk == Walk::scan) {
      multiply(y, problem_.gate, round, tokens, [](float gate) { return silu(gate); });
    } else if constexpr (kWalk == Walk::states) {
      multiply(y, problem_.gate, round, tokens, [](float gate) { return silu_slope(gate); });
      multiply(y, params_.trail.grad_out, round, tokens, [](float change) { return change; });
    }
  }

  template <class Factor>
  SUREKERN_DEVICE void multiply(Outputs& y, const Strided<4>& array, const Round& round, int tokens,
                                Factor factor) const {
    const T* row =
        array.at<const T>(work_.index, work_.first + int64_t{round.chunk} * kChunkTokens + Block::row(0),
                          work_.first_head + head_in_block(), own_column() + Block::first_column());
    const int columns = columns_ - Block::first_column();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      T elements[2][4 * kSlices] = {};
#pragma unroll
      for (int lower = 0; lower < 2; ++lower, row = computed_here(row + 8 * array.strides[1])) {
        const int token = 16 * half + 8 * lower;
        if (round.chunk + 2 < work_.chunks && columns > 0)
          prefetch_to_l2(row + kChunkTokens * array.strides[1]);
#pragma unroll
        for (int i = 0; i < 4 * kSlices; ++i) {
          const int column = i / 2 * 8 + i % 2;
          if (token < tokens && column < columns) elements[lower][i] = row[column * array.strides[3]];
        }
      }
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        y[half][slice] =
            y[half][slice] * block_of([&](int i) {
              return factor(to_float(elements[Block::half_of(i)][4 * slice + i / 4 * 2 + i % 2]));
            });
      }
    }
  }

  SUREKERN_DEVICE void store_outputs(const Outputs& y, Interval<int> rows) {
    const auto for_each_row = [&](auto store) {
#pragma unroll
      for (int row = 0; row < 2 * kHalves; ++row, out_ += direction_of(kWalk) * 8 * problem_.out.strides[1]) {
        store(has_token(rows, 8 * row) ? columns_ : 0, [&](int eight) {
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
