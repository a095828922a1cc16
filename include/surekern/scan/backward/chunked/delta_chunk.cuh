// A chunk of the delta rule's two walks in the backward pass: see delta/chunk.cuh and ../problem.h.
//
// Both solve that chunk's system. With w = beta / n^2, a token's solution x[t] adds w[t] x[t] k[t] to the
// state, or in reverse takes it away:
//
//   e[t]  = n[t] v[t] - exp(c[t]) S k[t] - sum over s < t of exp(c[t] - c[s]) (k[t] . k[s]) w[s] e[s]
//   du[t] = m[t]      + exp(c[t]) S k[t] - sum over s < t of exp(c[t] - c[s]) (k[t] . k[s]) w[s] du[s]
//
// In reverse S is the state's gradient, to which each token also adds f[t] dy[t] q[t], with f the outputs'
// factor. m[t] is what k[t] reads of the chunk's own such terms. The outputs are dv = n w du.
#pragma once

#include "surekern/scan/chunked/state.cuh"
#include "surekern/scan/delta/solver.cuh"

namespace surekern::detail::scan {

template <class Element, int kEntryCount, Walk kItsWalk>
struct DeltaTrailChunk {
  using T = Element;
  using Alone = DeltaTrailChunk;
  using Crowded = DeltaTrailChunk;
  using Operand = FineFragment<T>;
  static constexpr Rule kRule = Rule::delta;
  static constexpr Walk kWalk = kItsWalk;
  static constexpr int kEntries = kEntryCount, kChannels = chunked_channels(kRule, dtype_of<T>(), kEntries);
  static constexpr int kMostHeads = 1, kSlices = 1;
  static constexpr bool kReverses = kWalk == Walk::changes, kStateNeedsQ = kReverses,
                        kSpecialisesWarps = true;
  using Tiles = ChunkTiles<kEntries, kChannels>;

  struct Prepared {
    /// exp(c[t] - c[s]) (k[t] . q[s]) f[s]
    SharedFragment<Fragment<T>> mixes[kPairBlocks];
    SharedFragment<Operand> solvers[kPairBlocks];
    ByToken key_norms, weights, output_factors;
  };
  using Scratch = Square[kHalves];

  /// Two producers invert a block each. The third has the mixes with the first half's q, and the fourth the
  /// rest.
  static SUREKERN_DEVICE void prepare(Prepared& prepared, Scratch& scratch, Tiles& tiles,
                                      const ChunkDecays* decays, const ScanParams& params, int producer) {
#pragma unroll 1
    for (int job = producer; job < 2 * kPairBlocks; job += producer < 2 ? 2 * kPairBlocks : 2) {
      const int number = job < 4 ? job % 2 * 2 : 1;
      const bool is_mix = job >= 2 && job != 5;
      if (is_mix && !kReverses) continue;
      const PairBlock pairs(number);
      Block block = pairs.decayed(pairs.products<T>(tiles.k, is_mix ? tiles.q : tiles.k), *decays);
      if (is_mix) {
        if (job < 4) find_output_factors<T>(prepared.output_factors, tiles.q, params.problem, pairs);
        __syncwarp();
        prepared.mixes[number].store((block * prepared.output_factors.along_columns(pairs.earlier)).values);
        continue;
      }
      block = job < 2 ? inverse(block, scratch[job], prepared.key_norms, *decays, params.problem, job,
                                &prepared.weights)
                      : block_of([&](int i) { return -block.values[i]; });
      prepared.solvers[number].store(block.values);
    }
  }

  template <class Emit, class Keep>
  static SUREKERN_DEVICE void advance(WarpState<T, kEntries, 1>& slice, const Prepared& prepared,
                                      Tiles& tiles, ValueColumns<T> v, const ChunkDecays& decays, int,
                                      const ScanParams& params, [[maybe_unused]] Emit emit, Keep keep) {
    // S k[t], as (channel, t).
    Block recalled[kHalves];
    recalled[0].clear(), recalled[1].clear();
    for_each_sixteen<T, kEntries>(tiles, [&](int entry, auto& own) {
      const Operand state = Operand::of(slice.entries_from(0, entry));
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        add_outer(recalled[half].values, state, Fragment<T>::load_second(own.k, 16 * half, entry));
      return recalled[0].values[0];
    });

    const Fragment<T> values[] = {v.by_channel(0, 0), v.by_channel(1, 0)};
    Operand first_corrections, added[kHalves][1];
    Block by_token[kHalves][1];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Block sides = recalled[half] * decays.since_start.along_columns(half);
      if constexpr (kReverses) {
#pragma unroll
        for (int earlier = 0; earlier <= half; ++earlier)
          add_outer(sides.values, values[earlier],
                    prepared.mixes[PairBlock::number_of(half, earlier)].load());
      } else {
        const Block norms = prepared.key_norms.along_columns(half);
        sides = block_of([&](int i) { return fmaf(values[half][i], norms.values[i], -sides.values[i]); });
      }
      if (half == 1)
        add_outer(sides.values, first_corrections, prepared.solvers[PairBlock::number_of(1, 0)].load());
      const Operand right = Operand::of(sides.values),
                    solver = prepared.solvers[PairBlock::number_of(half, half)].load();
      Block solved;
      solved.clear(), by_token[half][0].clear();
      add_outer(solved.values, right, solver);
      add_outer(by_token[half][0].values, solver, right);
      if (!params.finds_transitions) keep(by_token[half][0], half);
      solved = solved * prepared.weights.along_columns(half);
      if (half == 0) first_corrections = Operand::of(solved.values);
      const Block to_end = decays.to_end.along_columns(half);
      added[half][0] = Operand::of(
          block_of([&](int i) { return direction_of(kWalk) * solved.values[i] * to_end.values[i]; }).values);
    }
    if constexpr (kReverses) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        by_token[half][0] =
            by_token[half][0] * (prepared.weights.along_rows(half) * prepared.key_norms.along_rows(half));
      if (!params.finds_transitions) emit(by_token);
      const auto weighted = [&](int half) {
        const Fragment<T> dy = v.by_channel(half, 0);
        const Block factors = prepared.output_factors.along_columns(half) * decays.to_end.along_columns(half);
        return Fragment<T>::of(block_of([&](int i) { return dy[i] * factors.values[i]; }).values);
      };
      const Fragment<T> changes[] = {weighted(0), weighted(1)};
      slice.advance(decays.total, added, tiles.k, [&](Block& sums, int entry) {
#pragma unroll
        for (int half = 0; half < kHalves; ++half)
          add_outer(sums.values, changes[half], Fragment<T>::load_transposed(tiles.q, 16 * half, entry));
      });
    } else {
      slice.advance(decays.total, added, tiles.k);
    }
  }
};

}  // namespace surekern::detail::scan
