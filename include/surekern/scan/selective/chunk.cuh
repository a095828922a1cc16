// A chunk of the selective scan, after Mamba-2's state-space duality (Dao and Gu, 2024): see ../chunk.cuh.
#pragma once

#include "surekern/scan/chunk.cuh"

namespace surekern::detail::scan {

template <class Element, int kEntryCount>
struct SelectiveChunk {
  using T = Element;
  static constexpr int kEntries = kEntryCount;
  static constexpr Rule kRule = Rule::selective;
  static constexpr int kMostHeads = 2;
  static constexpr int kResidentBlocks = std::is_same_v<T, BFloat16> && kEntries <= 128 ? 2 : 1;

  /// For each head, exp(c[t] - c[s]) (C[t] . B[s]) d[s].
  struct Prepared {
    SharedFragment<Fragment<T>> mixes[kMostHeads][kPairBlocks];
  };
  struct Scratch {};

  /// The warps that have no channels in a narrow block get the work that all share.
  static SUREKERN_DEVICE int head_of_decays(int warp) { return warp == 4 ? 0 : warp == 0 ? 1 : -1; }

  static SUREKERN_DEVICE void prepare(Prepared& prepared, Scratch&, ChunkTiles<kEntries>& tiles,
                                      const ChunkDecays* decays, int heads, const ScanParams& params,
                                      int warp) {
    const int number = warp - (kChunkedWarps - kPairBlocks);
    if (number < 0 || params.finds_transitions) return;
    const PairBlock pairs(number);
    const Block products = pairs.products<T>(tiles.q, tiles.k);
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      const Block mix =
          pairs.decayed(products, decays[head]) * decays[head].weights.along_columns(pairs.earlier);
      prepared.mixes[head][number].store(mix.values);
    }
  }

  /// The warp's values are those of `v` from `column` on. It calls `emit(half, y)`, with y as (t, channel).
  template <class ValueTile, class Emit>
  static SUREKERN_DEVICE void advance(StateSlice<T, kEntries>& slice, const Prepared& prepared,
                                      ChunkTiles<kEntries>& tiles, ValueTile& v, int column,
                                      const ChunkDecays& decays, int head, const ScanParams& params,
                                      Emit emit) {
    if (!params.finds_transitions) {
      Block y[kHalves];
      y[0].clear(), y[1].clear();
#pragma unroll
      for (int entry = 0; entry < kEntries; entry += 16) {
        const auto state = Fragment<T>::of(slice.entries_from(entry));
#pragma unroll
        for (int half = 0; half < kHalves; ++half)
          add_outer(y[half].values, Fragment<T>::load(tiles.q, 16 * half, entry), state);
      }
#pragma unroll
      for (int half = 0; half < kHalves; ++half) y[half] = y[half] * decays.since_start.along_rows(half);
#pragma unroll
      for (int earlier = 0; earlier < kHalves; ++earlier) {
        const auto x = Fragment<T>::load_transposed(v, 16 * earlier, column);
#pragma unroll
        for (int later = earlier; later < kHalves; ++later)
          add_outer(y[later].values, prepared.mixes[head][PairBlock::number_of(later, earlier)].load(), x);
      }
      emit(y);
    }
    Fragment<T> added[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const auto x = Fragment<T>::load_transposed(v, 16 * half, column);
      const Block factors = decays.to_end.along_columns(half) * decays.weights.along_columns(half);
      added[half] = Fragment<T>::of(block_of([&](int i) { return x[i] * factors.values[i]; }).values);
    }
    slice.advance(decays.total, added, tiles.k);
  }
};

}  // namespace surekern::detail::scan
