// Filling a tile of keys or values from a paged cache of any layout and type.
#pragma once

#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/tile.cuh"
#include "surekern/fmha/cache.h"

namespace surekern::detail {

/// Eight float8 elements as T, which holds each exactly.
template <class T>
SUREKERN_DEVICE uint4 widen_float8(uint2 bytes) {
  const Pack<Float16, 8> halves{{widen_float8_pair(bytes.x), widen_float8_pair(bytes.x >> 16), widen_float8_pair(bytes.y), widen_float8_pair(bytes.y >> 16)}};
  if constexpr (std::is_same_v<T, Float16>) return bit_cast<uint4>(halves);
  return bit_cast<uint4>(Pack<T, 8>::of([&](int i) { return halves[i]; }));
}

/// `kThreads` threads call it, each with its number, and later `finish_copies`. If `is_wide`, rows are whole,
/// aligned chunks of eight elements.
template <class T, int kThreads, class Tile, class Stored>
SUREKERN_DEVICE void start_filling(Tile& tile, const CacheRows<const Stored>& rows, bool is_wide, int first, TileExtent extent, unsigned thread) {
  if (!is_wide) return gather_rows<kThreads, T>(tile, rows, first, extent, thread);
  const int own_chunk = thread % 8;
#pragma unroll 2
  for (int row = thread / 8; row < Tile::kRows; row += kThreads / 8) {
    const bool has_data = row >= extent.first_row && row < extent.end_row;
    const Stored* from = has_data ? rows.row(first + row) + 8 * own_chunk : nullptr;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const bool reads = has_data && kPanelColumns * panel + 8 * own_chunk < extent.columns;
      uint4& chunk = tile.chunk(row, 8 * panel + own_chunk);
      if constexpr (sizeof(Stored) == 1) {
        chunk = widen_float8<T>(reads ? *reinterpret_cast<const uint2*>(from + kPanelColumns * panel) : uint2{});
      } else {
        start_copy(shared_address(&chunk), from + kPanelColumns * panel, reads);
      }
    }
  }
}

}  // namespace surekern::detail
