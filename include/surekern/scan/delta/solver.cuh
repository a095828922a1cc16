// What the producers find for a block of 16 tokens of the delta rule: see chunk.cuh.
#pragma once

#include "surekern/scan/chunked/chunk.cuh"

namespace surekern::detail::scan {

/// A block on the diagonal, padded against bank conflicts.
struct alignas(16) Square {
  static constexpr int kPitch = 20;
  float rows[16][kPitch];

  /// Calls `body(value, cell)` for the thread's part of a block.
  template <class Body>
  SUREKERN_DEVICE void for_each_own(Body body) {
    float* const first = &rows[Block::row(0)][Block::first_column()];
#pragma unroll
    for (int i = 0; i < 8; ++i) body(i, first[8 * Block::half_of(i) * kPitch + Block::column_of(i)]);
  }
};

/// scale over the norm of q[t], for the tokens of a block on the diagonal.
template <class T, class Tile>
SUREKERN_DEVICE void find_output_factors(ByToken& factors, Tile& q, const ScanProblem& problem,
                                         PairBlock pairs) {
  Block squares;
  squares.clear();
  if (problem.l2_norm) squares = pairs.products<T>(q, q);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = Block::row(half);
    const float square = row % 2 ? squares.values[6 * half + 1] : squares.values[6 * half];
    if (row % 8 / 2 != threadIdx.x % 4) continue;  // another lane has the diagonal
    factors.of[16 * pairs.later + row] =
        problem.scale * (problem.l2_norm ? inverse_root(square + kNormEpsilon) : 1);
  }
}

/// Of (I + diag(w) L)^-1 diag(w), with L the block below its diagonal and w = beta / n^2, each lane finds a
/// column by forward substitution. It also stores the norms, which are on that diagonal. With `weights`, it
/// stores w there, and leaves that factor out of the result's rows.
template <class Weights = std::nullptr_t>
SUREKERN_DEVICE Block inverse(Block block, Square& square, ByToken& norms, const ChunkDecays& decays,
                              const ScanProblem& problem, int half,
                              [[maybe_unused]] Weights weights = nullptr) {
  constexpr bool kWeighs = !std::is_pointer_v<Weights>;
  square.for_each_own([&](int i, float& cell) { cell = block.values[i]; });
  __syncwarp();
  const int own = fresh_thread_number() % 16;
  const float squares = problem.l2_norm ? square.rows[own][own] + kNormEpsilon : 1;
  const float factor = problem.l2_norm ? inverse_root(squares) : 1;
  const float weight = decays.weights.of[16 * half + own] * factor * factor;
  float column[16], unweighted[16];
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
    unweighted[row] = sum;
    column[row] = sum * __shfl_sync(kWholeWarp, weight, row);
  }
  __syncwarp();
  if (threadIdx.x % 32 < 16) {
    norms.of[16 * half + own] = squares * factor;
    if constexpr (!kWeighs) weights->of[16 * half + own] = weight;
#pragma unroll
    for (int row = 0; row < 16; ++row) square.rows[row][own] = kWeighs ? column[row] : unweighted[row];
  }
  __syncwarp();
  square.for_each_own([&](int i, float cell) { block.values[i] = cell; });
  return block;
}

}  // namespace surekern::detail::scan
