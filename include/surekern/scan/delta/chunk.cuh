// A chunk of the gated delta rule, after the WY form of Yang et al. (2024): see chunked/chunk.cuh.
//
// With n[t] the norm of k[t] under `l2_norm`, or else 1, the corrections solve a triangular system:
//
//   u[t] = beta[t] / n[t]^2 * (n[t] v[t] - exp(c[t]) S k[t] - sum over s < t of exp(c[t] - c[s]) (k[t] .
//   k[s]) u[s])
//
// So q and k are used as they are, and never rounded again. When keys repeat, the corrections are large and
// cancel, so whatever reaches the state has twice the inputs' precision.
#pragma once

#include "surekern/scan/chunked/state.cuh"
#include "surekern/scan/delta/solver.cuh"

namespace surekern::detail::scan {

template <class Element, int kEntryCount, Walk kItsWalk>
struct DeltaChunk {
  using T = Element;
  using Alone = DeltaChunk;
  using Crowded = DeltaChunk;
  using Fine = FineFragment<T>;
  static constexpr Rule kRule = Rule::delta;
  static constexpr Walk kWalk = kItsWalk;
  static constexpr int kEntries = kEntryCount, kChannels = chunked_channels(kRule, dtype_of<T>(), kEntries);
  static constexpr int kMostHeads = 1, kSlices = 1;
  static constexpr bool kSpecialisesWarps = true, kStateNeedsQ = false;
  using Tiles = ChunkTiles<kEntries, kChannels>;

  struct Prepared {
    /// exp(c[t] - c[s]) (q[t] . k[s])
    SharedFragment<Fine> mixes[kPairBlocks];
    /// On the diagonal, the inverses of the system's blocks. Below it, -exp(c[t] - c[s]) (k[t] . k[s]).
    SharedFragment<Fine> solvers[kPairBlocks];
    ByToken key_norms, output_factors;
  };

  using Scratch = Square[kHalves];

  /// Two producers invert a block each. The others take the diagonal's mixes, and then the blocks below it.
  static SUREKERN_DEVICE void prepare(Prepared& prepared, Scratch& scratch, Tiles& tiles,
                                      const ChunkDecays* decays, const ScanParams& params, int producer) {
#pragma unroll 1
    for (int job = producer; job < 2 * kPairBlocks; job += producer < 2 ? 2 * kPairBlocks : 2) {
      const int number = job < 4 ? job % 2 * 2 : 1;
      const bool is_mix = job >= 2 && job != 4;
      if (is_mix && params.finds_transitions) continue;
      const PairBlock pairs(number);
      Block block = pairs.decayed(pairs.products<T>(is_mix ? tiles.q : tiles.k, tiles.k), *decays);
      if (job < 2) {
        block = inverse(block, scratch[job], prepared.key_norms, *decays, params.problem, job);
      } else if (job < 4) {
        find_output_factors<T>(prepared.output_factors, tiles.q, params.problem, pairs);
      } else if (!is_mix) {
        block = block_of([&](int i) { return -block.values[i]; });
      }
      (is_mix ? prepared.mixes : prepared.solvers)[number].store(block.values);
    }
  }

  template <class Emit, class Keep>
  static SUREKERN_DEVICE void advance(WarpState<T, kEntries, 1>& slice, const Prepared& prepared,
                                      Tiles& tiles, ValueColumns<T> v, const ChunkDecays& decays, int,
                                      const ScanParams& params, Emit emit, Keep) {
    // S k[t], as (channel, t), and q[t] S^T.
    Block recalled[kHalves], y[kHalves][1];
    recalled[0].clear(), recalled[1].clear(), y[0][0].clear(), y[1][0].clear();
    const auto read_state = [&](auto writes) {
      for_each_sixteen<T, kEntries>(tiles, [&](int entry, auto& own) {
        const Fine state = Fine::of(slice.entries_from(0, entry));
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          add_outer(recalled[half].values, state, Fragment<T>::load_second(own.k, 16 * half, entry));
          if constexpr (decltype(writes)::value)
            add_outer(y[half][0].values, Fragment<T>::load(own.q, 16 * half, entry), state.high);
        }
        return recalled[0].values[0];
      });
    };
    params.finds_transitions ? read_state(std::false_type{}) : read_state(std::true_type{});

    Fine corrections[kHalves], added[kHalves][1];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const auto values = v.by_channel(half, 0);
      const Block norms = prepared.key_norms.along_columns(half),
                  since = decays.since_start.along_columns(half);
      Block errors = block_of([&](int i) {
        return fmaf(values[i], norms.values[i], -since.values[i] * recalled[half].values[i]);
      });
      if (half == 1)
        add_outer(errors.values, corrections[0], prepared.solvers[PairBlock::number_of(1, 0)].load());
      Block solved;
      solved.clear();
      add_outer(solved.values, Fine::of(errors.values),
                prepared.solvers[PairBlock::number_of(half, half)].load());
      corrections[half] = Fine::of(solved.values);
      added[half][0] = Fine::of((solved * decays.to_end.along_columns(half)).values);
    }
    if (!params.finds_transitions) {
#pragma unroll
      for (int later = 0; later < kHalves; ++later) {
        y[later][0] = y[later][0] * decays.since_start.along_rows(later);
#pragma unroll
        for (int earlier = 0; earlier <= later; ++earlier)
          add_outer(y[later][0].values, prepared.mixes[PairBlock::number_of(later, earlier)].load(),
                    corrections[earlier]);
        y[later][0] = y[later][0] * prepared.output_factors.along_rows(later);
      }
      emit(y);
    }
    slice.advance(decays.total, added, tiles.k);
  }
};

}  // namespace surekern::detail::scan
