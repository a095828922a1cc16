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

/// Of one head.
struct ChunkDecays {
  /// c, in powers of two; d or beta; exp(c); and exp(c[last] - c).
  ByToken log_sums, weights, since_start, to_end;
  float total;

  /// By a warp, with a token in each lane, for a few heads at once. Padding has a log-decay and a weight of
  /// 0.
  template <int kHeads, class LogDecay>
  static SUREKERN_DEVICE void fill(ChunkDecays* heads, const float* weights, LogDecay log_decay) {
    // Any stronger decay is 0 too, and would only cost the differences their precision.
    constexpr float kStrongest = -150;
    const int lane = threadIdx.x % 32;
    float sums[kHeads], lasts[kHeads];
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      sums[head] = warp_inclusive_sum(max_or_nan(log_decay(head) * kLog2E, kStrongest), lane);
      lasts[head] = __shfl_sync(kWholeWarp, sums[head], 31);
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

/// Of a warp's channels, as (channel, entry).
template <class T, int kEntries, int kSlices>
class WarpState {
 public:
  SUREKERN_DEVICE const float* entries_from(int slice, int entry) const {
    return slices_[slice].values + entry / 2;
  }

  template <class Value>
  SUREKERN_DEVICE void start(Value value) {
    const int row = Block::row(0), column = Block::first_column();
#pragma unroll
    for (int i = 0; i < kSlices * kCount; ++i) {
      slices_[i / kCount].values[i % kCount] = value(
          row + i / kCount * kSliceChannels + 8 * Block::half_of(i), column + Block::column_of(i % kCount));
    }
  }

  /// `added` is exp(c[last] - c[s]) u[s], as (channel, s).
  template <class Operand>
  SUREKERN_DEVICE void advance(float decay, const Operand (&added)[kHalves][kSlices],
                               SwizzledTile<kChunkTokens, kEntries>& k) {
    for_each_sixteen<T, kEntries>(k, [&](int entry, auto& tile) {
      const Fragment<T> keys[] = {Fragment<T>::load_transposed(tile, 0, entry),
                                  Fragment<T>::load_transposed(tile, 16, entry)};
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        // Tensor cores truncate as they add, so the state itself stays out of them.
        Block sums;
        sums.clear();
#pragma unroll
        for (int half = 0; half < kHalves; ++half) add_outer(sums.values, added[half][slice], keys[half]);
        float* const values = slices_[slice].values + entry / 2;
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = fmaf(decay, values[i], sums.values[i]);
      }
      return entries_from(kSlices - 1, entry)[7];
    });
  }

  /// Only what lies within `columns` and `entries`, from `offset` on. To convert here would wait for each.
  SUREKERN_DEVICE void start_loading(const Strided<4>& states, int64_t offset, int columns, int entries) {
    for_each_stored(
        states, offset, columns, entries,
        [](float& value, auto element) {
          if constexpr (std::is_same_v<decltype(element), float>) {
            value = element;
          } else {
            value = __uint_as_float(element.bits);
          }
        },
        [](float* pair, const float* cells) {
          const float2 loaded = __ldcg(reinterpret_cast<const float2*>(cells));
          pair[0] = loaded.x, pair[1] = loaded.y;
        });
  }

  /// It uses every value, or the compiler would wait for them, and with them for any later load, in every
  /// round.
  SUREKERN_DEVICE void finish_loading(bool holds_16_bits) {
#pragma unroll
    for (int i = 0; i < kSlices * kCount; ++i) {
      float& value = slices_[i / kCount].values[i % kCount];
      value = max_or_nan(holds_16_bits ? to_float(T{uint16_t(__float_as_uint(value))}) : value, -kInfinity);
    }
  }

  SUREKERN_DEVICE void store(const Strided<4>& states, int64_t offset, int columns, int entries) {
    for_each_stored(
        states, offset, columns, entries,
        [](float value, auto& element) { element = from_float<std::decay_t<decltype(element)>>(value); },
        [](const float* pair, float* cells) {
          Pack<float, 2>::of([&](int i) { return pair[i]; }).store(cells);
        });
  }

 private:
  static constexpr int kCount = kEntries / 2;

  /// Calls `body(value, element)`, or if all are whole pairs of floats `on_pair(values, cells)`.
  template <class Body, class OnPair>
  SUREKERN_DEVICE void for_each_stored(const Strided<4>& states, int64_t offset, int columns, int entries,
                                       Body body, OnPair on_pair) {
    const int64_t down = 8 * states.strides[2], across = states.strides[3];
    offset += states.offset(0, 0, Block::row(0), Block::first_column());
    columns -= Block::row(0);
    entries -= Block::first_column();
    const auto walk = [&](auto* first) {
#pragma unroll
      for (int row = 0; row < 2 * kSlices; ++row) {
        auto* at = computed_here(first + row * down);
        const int count = 8 * row < columns ? entries : 0;
#pragma unroll
        for (int entry = 0; entry < kEntries; entry += 8, at = computed_here(at + 8 * across)) {
          float* const pair = slices_[row / 2].values + entry / 2 + row % 2 * 2;
          if (entry < count) body(pair[0], at[0]);
          if (entry + 1 < count) body(pair[1], at[across]);
        }
      }
    };
    if (states.dtype != DType::float32) return walk(static_cast<T*>(states.data) + offset);
    float* const first = static_cast<float*>(states.data) + offset;
    const bool is_whole = columns > 16 * kSlices - 8 && entries >= kEntries - 6;
    if (!is_whole || across != 1 || reinterpret_cast<uintptr_t>(first) % 8 != 0) return walk(first);
#pragma unroll
    for (int row = 0; row < 2 * kSlices; ++row) {
#pragma unroll
      for (int entry = 0; entry < kEntries; entry += 8)
        on_pair(slices_[row / 2].values + entry / 2 + row % 2 * 2, first + row * down + entry);
    }
  }

  Accumulator<kEntries> slices_[kSlices];
};

}  // namespace surekern::detail::scan
