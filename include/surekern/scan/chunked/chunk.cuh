// What the chunked forms of both rules share: a chunk's tiles and decays.
//
// With c the cumulative log-decay from a chunk's start, and u what a token adds to a channel (d v, or the
// delta rule's correction), a chunk takes the state S of (channel, entry) on by
//
//   y[t] = exp(c[t]) q[t] S^T + sum over s <= t of exp(c[t] - c[s]) (q[t] . k[s]) u[s]
//   S    = exp(c[last]) S + sum over s of exp(c[last] - c[s]) outer(u[s], k[s])
//
// A chunk is two halves of 16 tokens, so a matrix over (t, s) is three blocks: 0 0, 1 0 and 1 1.
//
// A state's gradient follows the same equations with the tokens in reverse, if each c leaves out its own
// token's decay.
#pragma once

#include "surekern/cuda/fragment.cuh"
#include "surekern/cuda/tile.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/scan/piece.cuh"

namespace surekern::detail::scan {

/// A thread's place in it is found afresh, or all that follows from it would be kept in registers.
struct Block : Accumulator<16> {
  static SUREKERN_DEVICE int first_column() { return fresh_thread_number() % 4 * 2; }
  static SUREKERN_DEVICE int row(int half) { return fresh_thread_number() % 32 / 4 + 8 * half; }
};

inline constexpr int kHalves = kChunkTokens / 16, kPairBlocks = 3;

using ValueTile = SwizzledTile<kChunkTokens, kPanelColumns>;

template <int kEntries, int kChannels>
struct ChunkTiles {
  SwizzledTile<kChunkTokens, kEntries> q, k;
  ValueTile v[kChannels / kPanelColumns];
};

/// An array's rows in the order of a walk, for tile.cuh.
template <class T, Walk kWalk>
struct TokenRows {
  const Strided<4>& array;
  const T* first;

  SUREKERN_DEVICE const T* row(int token) const { return first + token * row_stride(); }
  SUREKERN_DEVICE int64_t row_stride() const { return direction_of(kWalk) * array.strides[1]; }
  SUREKERN_DEVICE int64_t column_stride() const { return array.strides[3]; }
};

/// The backward pass needs the states, but outputs only for a gate's gradient.
template <Walk kWalk>
SUREKERN_DEVICE bool finds_outputs(const ScanParams& params) {
  return !params.finds_transitions && (kWalk != Walk::states || params.problem.out);
}

/// A warp's slices of the values.
template <class T>
struct ValueColumns {
  ValueTile& tile;
  int first;

  /// As (t, channel), and as (channel, t).
  SUREKERN_DEVICE Fragment<T> by_token(int half, int slice) const {
    return Fragment<T>::load(tile, 16 * half, first + kSliceChannels * slice);
  }
  SUREKERN_DEVICE Fragment<T> by_channel(int half, int slice) const {
    return Fragment<T>::load_transposed(tile, 16 * half, first + kSliceChannels * slice);
  }
};

/// A block whose rows are all these 16 numbers.
SUREKERN_DEVICE Block along_columns(const float* numbers) {
  const auto* const pairs = reinterpret_cast<const float2*>(numbers + Block::first_column());
  const float2 low = pairs[0], high = pairs[4];
  return {{{low.x, low.y, low.x, low.y, high.x, high.y, high.x, high.y}}};
}

/// One number for each token of a chunk.
struct alignas(16) ByToken {
  float of[kChunkTokens];

  /// For a block of one half's tokens, as its rows or as its columns.
  SUREKERN_DEVICE Block along_rows(int half) const {
    const float* const own = of + 16 * half + Block::row(0);
    const float upper = own[0], lower = own[8];
    return {{{upper, upper, lower, lower, upper, upper, lower, lower}}};
  }
  SUREKERN_DEVICE Block along_columns(int half) const { return scan::along_columns(of + 16 * half); }
};

/// Calls `body(entry, tiles)` for each 16 entries. It returns one of its last results.
///
/// The compiler starts as many reads as registers hold, and a few more. So where they are scarce, the tiles'
/// address now and then depends on such a result: threadIdx.y is 0, but it cannot know.
template <class T, int kEntries, class Tiles, class Body>
SUREKERN_DEVICE void for_each_sixteen(Tiles& tiles, Body body) {
  constexpr int kAtOnce = Fragment<T>::kIsTf32 ? 32 : kEntries;
  char* address = reinterpret_cast<char*>(&tiles);
#pragma unroll
  for (int entry = 0; entry < kEntries; entry += 16) {
    const float result = body(entry, *reinterpret_cast<Tiles*>(address));
    if ((entry + 16) % kAtOnce == 0) address += __float_as_uint(result) & threadIdx.y;
  }
}

/// Calls `body(half, slice)`.
template <int kSlices, class Body>
SUREKERN_DEVICE void for_each_block(Body body) {
#pragma unroll
  for (int i = 0; i < kHalves * kSlices; ++i) body(i / kSlices, i % kSlices);
}

template <class Value>
SUREKERN_DEVICE Block block_of(Value value) {
  Block block;
#pragma unroll
  for (int i = 0; i < 8; ++i) block.values[i] = value(i);
  return block;
}

SUREKERN_DEVICE Block operator*(const Block& first, const Block& second) {
  return block_of([&](int i) { return first.values[i] * second.values[i]; });
}

/// Any stronger decay is 0 too, and would only cost the differences of sums their precision.
SUREKERN_DEVICE float in_powers_of_two(float log_decay) { return max_or_nan(log_decay * kLog2E, -150); }

/// Of one head.
struct ChunkDecays {
  /// c, in powers of two; d or beta; exp(c); and exp(c[last] - c).
  ByToken log_sums, weights, since_start, to_end;
  float total;

  /// By a warp, with a token in each lane, for a few heads at once. Padding has a log-decay and a weight of
  /// 0.
  template <int kHeads, Walk kWalk, class LogDecay>
  static SUREKERN_DEVICE void fill(ChunkDecays* heads, const float* weights, LogDecay log_decay) {
    const int lane = threadIdx.x % 32;
    float sums[kHeads], lasts[kHeads];
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      sums[head] = warp_inclusive_sum(in_powers_of_two(log_decay(head)), lane);
      lasts[head] = __shfl_sync(kWholeWarp, sums[head], 31);
      if constexpr (kWalk == Walk::changes) {
        const float earlier = __shfl_up_sync(kWholeWarp, sums[head], 1);
        sums[head] = lane > 0 ? earlier : 0;
      }
    }
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      ChunkDecays& own = heads[head];
      own.log_sums.of[lane] = sums[head];
      own.weights.of[lane] = weights[head];
      own.since_start.of[lane] = fast_exp2(sums[head]);
      own.to_end.of[lane] = fast_exp2(lasts[head] - sums[head]);
      const Decay<float> decay = Decay<float>::of<GpuMath>(lasts[head] * kLn2);
      if (lane == 0) own.total = __fadd_rn(decay.whole, decay.rest);
    }
  }
};

/// One of the three blocks of a matrix over (t, s).
struct PairBlock {
  int later, earlier;

  SUREKERN_DEVICE explicit PairBlock(int number) : later(number > 0), earlier(number > 1) {}
  static SUREKERN_DEVICE int number_of(int later, int earlier) { return later + earlier; }

  /// first[t] . second[s]
  template <class T, int kEntries>
  SUREKERN_DEVICE Block products(SwizzledTile<kChunkTokens, kEntries>& first,
                                 SwizzledTile<kChunkTokens, kEntries>& second) const {
    Block sums;
    sums.clear();
#pragma unroll
    for (int entry = 0; entry < kEntries; entry += 16) {
      uint32_t left[4], right[4];
      load_left(left, first, 0, 16 * later, entry);
      load_right_transposed(right, second, 16 * earlier, entry);
      add_product<T>(sums.values, left, right);
    }
    return sums;
  }

  /// Times exp(c[t] - c[s]) where s <= t, and 0 elsewhere.
  SUREKERN_DEVICE Block decayed(const Block& block, const ChunkDecays& decays) const {
    const Block at_t = decays.log_sums.along_rows(later), at_s = decays.log_sums.along_columns(earlier);
    const int distance = 16 * (later - earlier) + Block::row(0) - Block::first_column();
    return block_of([&](int i) {
      const bool is_seen = distance + 8 * Block::half_of(i) >= Block::column_of(i);
      return is_seen ? block.values[i] * fast_exp2(at_t.values[i] - at_s.values[i]) : 0;
    });
  }
};

}  // namespace surekern::detail::scan
