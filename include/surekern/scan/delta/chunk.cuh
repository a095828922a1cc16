// A chunk of the gated delta rule, after the WY form of Yang et al. (2024): see ../chunk.cuh.
//
// With n[t] the norm of k[t] under `l2_norm`, or else 1, the corrections solve a triangular system:
//
//   u[t] = beta[t] / n[t]^2 * (n[t] v[t] - exp(c[t]) S k[t] - sum over s < t of exp(c[t] - c[s]) (k[t] .
//   k[s]) u[s])
//
// So q and k are used as they are, and never rounded again. When keys repeat, the corrections are large and
// cancel, so whatever reaches the state has twice the inputs' precision.
#pragma once

#include "surekern/scan/chunk.cuh"

namespace surekern::detail::scan {

template <class Element, int kEntryCount>
struct DeltaChunk {
  using T = Element;
  using Fine = FineFragment<T>;
  static constexpr int kEntries = kEntryCount;
  static constexpr Rule kRule = Rule::delta;
  static constexpr int kMostHeads = 1, kResidentBlocks = 1;

  struct Prepared {
    /// exp(c[t] - c[s]) (q[t] . k[s])
    SharedFragment<Fine> mixes[kPairBlocks];
    /// On the diagonal, the inverses of the system's blocks. Below it, -exp(c[t] - c[s]) (k[t] . k[s]).
    SharedFragment<Fine> solvers[kPairBlocks];
    ByToken key_norms, output_factors;
  };

  /// A block on the diagonal, padded against bank conflicts.
  struct alignas(16) Square {
    float rows[16][20];

    SUREKERN_DEVICE float& own(int value) {
      return rows[Block::row(Block::half_of(value))][Block::column_of(value) + Block::first_column()];
    }
  };
  using Scratch = Square[kHalves];

  /// The warps that have no channels in a narrow block get the work that all share.
  static SUREKERN_DEVICE int head_of_decays(int warp) { return warp == 2 ? 0 : -1; }

  static SUREKERN_DEVICE void prepare(Prepared& prepared, Scratch& scratch, ChunkTiles<kEntries>& tiles,
                                      const ChunkDecays* decays, int, const ScanParams& params, int warp) {
    if (warp >= 5) {
      if (!params.finds_transitions) prepare_mix(prepared, tiles, *decays, params.problem, warp - 5);
    } else if (warp >= 2) {
      const int number = warp == 2 ? 1 : 2 * (warp - 3);
      const PairBlock pairs(number);
      Block block = pairs.decayed(pairs.products<T>(tiles.k, tiles.k), *decays);
      block = pairs.later == pairs.earlier ? inverse(block, scratch[pairs.later], prepared.key_norms, *decays,
                                                     params.problem, pairs.later)
                                           : block_of([&](int i) { return -block.values[i]; });
      prepared.solvers[number].store(block.values);
    }
  }

  /// The warp's values are those of `v` from `column` on. It calls `emit(y)`, with y as (t, channel).
  template <class ValueTile, class Emit>
  static SUREKERN_DEVICE void advance(StateSlice<T, kEntries>& slice, const Prepared& prepared,
                                      ChunkTiles<kEntries>& tiles, ValueTile& v, int column,
                                      const ChunkDecays& decays, int, const ScanParams& params, Emit emit) {
    // S k[t], as (channel, t), and q[t] S^T.
    Block recalled[kHalves], y[kHalves];
    recalled[0].clear(), recalled[1].clear(), y[0].clear(), y[1].clear();
    const auto read_state = [&](auto writes) {
#pragma unroll
      for (int entry = 0; entry < kEntries; entry += 16) {
        const Fine state = Fine::of(slice.entries_from(entry));
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          add_outer(recalled[half].values, state, Fragment<T>::load_second(tiles.k, 16 * half, entry));
          if constexpr (decltype(writes)::value)
            add_outer(y[half].values, Fragment<T>::load(tiles.q, 16 * half, entry), state.high);
        }
      }
    };
    params.finds_transitions ? read_state(std::false_type{}) : read_state(std::true_type{});

    Fine corrections[kHalves], added[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const auto values = Fragment<T>::load_transposed(v, 16 * half, column);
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
      added[half] = Fine::of((solved * decays.to_end.along_columns(half)).values);
    }
    slice.advance(decays.total, added, tiles.k);
    if (params.finds_transitions) return;

#pragma unroll
    for (int later = 0; later < kHalves; ++later) {
      y[later] = y[later] * decays.since_start.along_rows(later);
#pragma unroll
      for (int earlier = 0; earlier <= later; ++earlier)
        add_outer(y[later].values, prepared.mixes[PairBlock::number_of(later, earlier)].load(),
                  corrections[earlier]);
      y[later] = y[later] * prepared.output_factors.along_rows(later);
    }
    emit(y);
  }

 private:
  static SUREKERN_DEVICE void prepare_mix(Prepared& prepared, ChunkTiles<kEntries>& tiles,
                                          const ChunkDecays& decays, const ScanProblem& problem, int number) {
    const PairBlock pairs(number);
    prepared.mixes[number].store(pairs.decayed(pairs.products<T>(tiles.q, tiles.k), decays).values);
    if (pairs.later != pairs.earlier) return;
    Block squares;
    squares.clear();
    if (problem.l2_norm) squares = pairs.products<T>(tiles.q, tiles.q);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Block::row(half);
      const float square = row % 2 ? squares.values[6 * half + 1] : squares.values[6 * half];
      if (row % 8 / 2 != threadIdx.x % 4) continue;  // another lane has the diagonal
      prepared.output_factors.of[16 * pairs.later + row] =
          problem.scale * (problem.l2_norm ? inverse_root(square + kNormEpsilon) : 1);
    }
  }

  /// Of (I + diag(w) L)^-1 diag(w), with L the block below its diagonal and w = beta / n^2, each lane finds a
  /// column by forward substitution. It also stores the norms, which are on that diagonal.
  static SUREKERN_DEVICE Block inverse(const Block& block, Square& square, ByToken& norms,
                                       const ChunkDecays& decays, const ScanProblem& problem, int half) {
#pragma unroll
    for (int i = 0; i < 8; ++i) square.own(i) = block.values[i];
    __syncwarp();
    const int own = fresh_thread_number() % 16;
    const float squares = problem.l2_norm ? square.rows[own][own] + kNormEpsilon : 1;
    const float factor = problem.l2_norm ? inverse_root(squares) : 1;
    const float weight = decays.weights.of[16 * half + own] * factor * factor;
    float column[16];
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      float sum = row == own;
#pragma unroll
      for (int first = 0; first < row; first += 4) {
        const auto four = Pack<float, 4>::load(square.rows[row] + first);
#pragma unroll
        for (int earlier = first; earlier < lesser(first + 4, row); ++earlier)
          sum = fmaf(-four[earlier - first], column[earlier], sum);
      }
      column[row] = sum * __shfl_sync(kWholeWarp, weight, row);
    }
    __syncwarp();
    if (threadIdx.x % 32 < 16) {
      norms.of[16 * half + own] = squares * factor;
#pragma unroll
      for (int row = 0; row < 16; ++row) square.rows[row][own] = column[row];
    }
    __syncwarp();
    return block_of([&](int i) { return square.own(i); });
  }
};

}  // namespace surekern::detail::scan
