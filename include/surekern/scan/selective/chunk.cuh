// A chunk of the selective scan, after Mamba-2's state-space duality (Dao and Gu, 2024): see
// chunked/chunk.cuh.
#pragma once

#include "surekern/scan/chunked/state.cuh"

namespace surekern::detail::scan {

/// A consumer takes `kSliceCount` slices of channels. In reverse, d is a factor of the outputs instead of the
/// inputs: with B, C and dy as q, k and v, they are then dx.
template <class Element, int kEntryCount, int kSliceCount, Walk kItsWalk>
struct SlicedChunk {
  using T = Element;
  static constexpr Rule kRule = Rule::selective;
  static constexpr Walk kWalk = kItsWalk;
  static constexpr bool kReverses = kWalk == Walk::changes, kStateNeedsQ = false;
  static constexpr int kEntries = kEntryCount, kChannels = chunked_channels(kRule, dtype_of<T>(), kEntries);
  static constexpr int kMostHeads = kChannels / kPanelColumns;
  static constexpr int kSlices = kSliceCount;
  static constexpr bool kSpecialisesWarps = kSlices == 1;

  /// For each head, exp(c[t] - c[s]) (C[t] . B[s]) d[s].
  struct Prepared {
    SharedFragment<Fragment<T>> mixes[kMostHeads][kPairBlocks];
  };
  struct Scratch {};
  using Tiles = ChunkTiles<kEntries, kChannels>;

  /// The first producer has found the decays.
  static SUREKERN_DEVICE void prepare(Prepared& prepared, Scratch&, Tiles& tiles, const ChunkDecays* decays,
                                      const ScanParams& params, int producer) {
    if (producer == 0 || !finds_outputs<kWalk>(params)) return;
    const PairBlock pairs(producer - 1);
    const Block products = pairs.products<T>(tiles.q, tiles.k);
    Block mixes[kMostHeads];
#pragma unroll
    for (int head = 0; head < kMostHeads; ++head) {
      const ByToken& steps = decays[head].weights;
      mixes[head] = pairs.decayed(products, decays[head]) *
                    (kReverses ? steps.along_rows(pairs.later) : steps.along_columns(pairs.earlier));
    }
#pragma unroll
    for (int head = 0; head < kMostHeads; ++head)
      prepared.mixes[head][producer - 1].store(mixes[head].values);
  }

  template <class Emit, class Keep>
  static SUREKERN_DEVICE void advance(WarpState<T, kEntries, kSlices>& state, const Prepared& prepared,
                                      Tiles& tiles, ValueColumns<T> v, const ChunkDecays& decays, int head,
                                      const ScanParams& params, Emit emit, Keep) {
    if (finds_outputs<kWalk>(params)) {
      Block y[kHalves][kSlices];
      for_each_block<kSlices>([&](int half, int slice) { y[half][slice].clear(); });
      for_each_sixteen<T, kEntries>(tiles, [&](int entry, auto& own) {
        const Fragment<T> C[] = {Fragment<T>::load(own.q, 0, entry), Fragment<T>::load(own.q, 16, entry)};
        Fragment<T> states[kSlices];
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice)
          states[slice] = Fragment<T>::of(state.entries_from(slice, entry));
        for_each_block<kSlices>(
            [&](int half, int slice) { add_outer(y[half][slice].values, C[half], states[slice]); });
        return y[0][0].values[0];
      });
      const auto factor_of = [&](int half) {
        const Block since = decays.since_start.along_rows(half);
        return kReverses ? since * decays.weights.along_rows(half) : since;
      };
      const Block since_start[] = {factor_of(0), factor_of(1)};
      for_each_block<kSlices>(
          [&](int half, int slice) { y[half][slice] = y[half][slice] * since_start[half]; });
#pragma unroll
      for (int earlier = 0; earlier < kHalves; ++earlier) {
        Fragment<T> x[kSlices];
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) x[slice] = v.by_channel(earlier, slice);
#pragma unroll
        for (int later = earlier; later < kHalves; ++later) {
          const Fragment<T> mix = prepared.mixes[head][PairBlock::number_of(later, earlier)].load();
#pragma unroll
          for (int slice = 0; slice < kSlices; ++slice) add_outer(y[later][slice].values, mix, x[slice]);
        }
      }
      emit(y);
    }
    const auto factor_of = [&](int half) {
      const Block to_end = decays.to_end.along_columns(half);
      return kReverses ? to_end : to_end * decays.weights.along_columns(half);
    };
    const Block factors[] = {factor_of(0), factor_of(1)};
    Fragment<T> added[kHalves][kSlices];
    for_each_block<kSlices>([&](int half, int slice) {
      const Fragment<T> x = v.by_channel(half, slice);
      added[half][slice] =
          Fragment<T>::of(block_of([&](int i) { return x[i] * factors[half].values[i]; }).values);
    });
    state.advance(decays.total, added, tiles.k);
  }
};

/// Two slices halve the reads of B and C from shared memory, if they fit the registers. One gives a block
/// more warps, and a shorter round.
template <class T, int kEntries, Walk kWalk>
struct SelectiveChunk {
  using Alone = SlicedChunk<T, kEntries, 1, kWalk>;
  using Crowded =
      std::conditional_t<Fragment<T>::kIsTf32 && (kEntries > 64), Alone, SlicedChunk<T, kEntries, 2, kWalk>>;
};

}  // namespace surekern::detail::scan
