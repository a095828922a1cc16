// A warp's slice of the state, which stays in its registers: see chunk.cuh.
#pragma once

#include "surekern/scan/chunked/chunk.cuh"

namespace surekern::detail::scan {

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

  /// `added` is exp(c[last] - c[s]) u[s], as (channel, s). `add_more(sums, entry)` may add to a slice.
  template <class Operand, class... AddMore>
  SUREKERN_DEVICE void advance(float decay, const Operand (&added)[kHalves][kSlices],
                               SwizzledTile<kChunkTokens, kEntries>& k, AddMore... add_more) {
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
        (add_more(sums, entry), ...);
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
