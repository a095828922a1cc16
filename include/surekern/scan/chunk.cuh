// What the chunked forms of both rules share: a chunk's tiles and decays, and a warp's slice of the state.
//
// With c the cumulative log-decay from a chunk's start, and u what a token adds to a channel (d v, or the
// delta rule's correction), a chunk takes the state S of (channel, entry) on by
//
//   y[t] = exp(c[t]) q[t] S^T + sum over s <= t of exp(c[t] - c[s]) (q[t] . k[s]) u[s]
//   S    = exp(c[last]) S + sum over s of exp(c[last] - c[s]) outer(u[s], k[s])
//
// A chunk is two halves of 16 tokens, so a matrix over (t, s) is three blocks: 0 0, 1 0 and 1 1.
#pragma once

#include "surekern/cuda/fragment.cuh"
#include "surekern/cuda/tile.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/scan/piece.cuh"

namespace surekern::detail::scan {

using Block = Accumulator<16>;
inline constexpr int kHalves = kChunkTokens / 16, kPairBlocks = 3;

template <int kEntries>
struct ChunkTiles {
  SwizzledTile<kChunkTokens, kEntries> q, k;
  SwizzledTile<kChunkTokens, kChunkedWarps * kSliceChannels / 2> v[2];
};

/// One number for each token of a chunk.
struct alignas(16) ByToken {
  float of[kChunkTokens];

  /// For a block of one half's tokens, as its rows or as its columns.
  SUREKERN_DEVICE Block along_rows(int half) const {
    Block block;
#pragma unroll
    for (int i = 0; i < 8; ++i) block.values[i] = of[16 * half + Block::row(Block::half_of(i))];
    return block;
  }

  SUREKERN_DEVICE Block along_columns(int half) const {
    Block block;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float2 pair =
          reinterpret_cast<const float2&>(of[16 * half + Block::column_of(i) + Block::first_column()]);
      block.values[i] = pair.x;
      block.values[i + 1] = pair.y;
    }
    return block;
  }
};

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

/// Of one head.
struct ChunkDecays {
  /// c, in powers of two; d or beta; exp(c); and exp(c[last] - c).
  ByToken log_sums, weights, since_start, to_end;
  float total;

  /// By a warp, with a token in each lane. Padding has a log-decay and a weight of 0.
  SUREKERN_DEVICE void fill(float log_decay, float weight) {
    // Any stronger decay is 0 too, and would only cost the differences their precision.
    constexpr float kStrongest = -150;
    const int lane = threadIdx.x % 32;
    const float sum = warp_inclusive_sum(max_or_nan(log_decay * kLog2E, kStrongest), lane);
    const float last = __shfl_sync(kWholeWarp, sum, 31);
    log_sums.of[lane] = sum;
    weights.of[lane] = weight;
    since_start.of[lane] = fast_exp2(sum);
    to_end.of[lane] = fast_exp2(last - sum);
    const Decay<float> decay = Decay<float>::of<GpuMath>(last * kLn2);
    if (lane == 0) total = decay.whole + decay.rest;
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

  /// t - s
  SUREKERN_DEVICE int distance(int value) const {
    return 16 * (later - earlier) + Block::row(Block::half_of(value)) - Block::column_of(value) -
           Block::first_column();
  }

  /// Times exp(c[t] - c[s]) where s <= t, and 0 elsewhere.
  SUREKERN_DEVICE Block decayed(const Block& block, const ChunkDecays& decays) const {
    const Block at_t = decays.log_sums.along_rows(later), at_s = decays.log_sums.along_columns(earlier);
    return block_of([&](int i) {
      return distance(i) >= 0 ? block.values[i] * fast_exp2(at_t.values[i] - at_s.values[i]) : 0;
    });
  }
};

/// A warp's 16 channels.
template <class T, int kEntries>
struct StateSlice {
  Accumulator<kEntries> state;

  SUREKERN_DEVICE const float* entries_from(int entry) const { return state.values + entry / 2; }

  /// `added` is exp(c[last] - c[s]) u[s], as (channel, s).
  template <class Operand>
  SUREKERN_DEVICE void advance(float decay, const Operand (&added)[kHalves],
                               SwizzledTile<kChunkTokens, kEntries>& k) {
#pragma unroll
    for (int entry = 0; entry < kEntries; entry += 16) {
      // Tensor cores truncate as they add, so the state itself stays out of them.
      Block sums;
      sums.clear();
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        add_outer(sums.values, added[half], Fragment<T>::load_transposed(k, 16 * half, entry));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        state.values[entry / 2 + i] = fmaf(decay, state.values[entry / 2 + i], sums.values[i]);
    }
  }

  /// Calls `body(value, element)` for each value that lies within `columns` and `entries`.
  template <class Stored, class Body>
  SUREKERN_DEVICE void for_each_stored(const Strided<4>& states, int64_t offset, int columns, int entries,
                                       Body body) {
    Stored* first = static_cast<Stored*>(states.data) + offset +
                    states.offset(0, 0, Block::row(0), Block::first_column());
    const int64_t down = 8 * states.strides[2], across = states.strides[3];
    columns -= Block::row(0);
    entries -= Block::first_column();
#pragma unroll
    for (int i = 0; i < state.kCount; ++i) {
      const int half = Block::half_of(i);
      if (8 * half < columns && Block::column_of(i) < entries)
        body(state.values[i], first[half * down + i % 2 * across]);
      if (i % 4 == 3) first = computed_here(first + 8 * across);
    }
  }

  SUREKERN_DEVICE void load(const Strided<4>& states, int64_t offset, int columns, int entries) {
    const auto body = [](float& value, auto element) { value = to_float(element); };
    states.dtype == DType::float32 ? for_each_stored<float>(states, offset, columns, entries, body)
                                   : for_each_stored<T>(states, offset, columns, entries, body);
  }

  SUREKERN_DEVICE void store(const Strided<4>& states, int64_t offset, int columns, int entries) {
    const auto body = [](float value, auto& element) {
      element = from_float<std::decay_t<decltype(element)>>(value);
    };
    states.dtype == DType::float32 ? for_each_stored<float>(states, offset, columns, entries, body)
                                   : for_each_stored<T>(states, offset, columns, entries, body);
  }
};

}  // namespace surekern::detail::scan
