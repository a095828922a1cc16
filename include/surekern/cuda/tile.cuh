// Tiles of 16-bit elements in shared memory, in chunks of eight, and filling them from rows of any layout. A
// float32 takes two columns.
#pragma once

#include "surekern/core/convert.h"
#include "surekern/cuda/shared.cuh"

namespace surekern::detail {

inline constexpr int kPanelColumns = 64;

/// Panels of 64 columns, so that a row is 128 bytes, with each row's eight chunks permuted by its number:
/// the 128-byte swizzle that TMA writes, and that ldmatrix and wgmma read without bank conflicts.
template <int kRowCount, int kColumns>
struct alignas(1024) SwizzledTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * 128;
  uint4 chunks[kPanels][kRows][8];

  /// A chunk's shared memory address, from which others are one instruction away.
  struct Place {
    uint32_t address;

    /// Neither step may have a bit in common with this place's row or chunk among their lowest three.
    SUREKERN_DEVICE uint32_t plus(int rows, int chunks) const {
      return (address ^ ((rows ^ chunks) & 7) * 16) + chunks / 8 * kPanelBytes + rows * 128;
    }
  };

  SUREKERN_DEVICE uint4& chunk(int row, int number) { return chunks[number >> 3][row][(number ^ row) & 7]; }
  SUREKERN_DEVICE Place place(int row, int number) { return {shared_address(&chunk(row, number))}; }

  /// Some columns, from the start of a panel on.
  template <int kCount>
  SUREKERN_DEVICE SwizzledTile<kRows, kCount>& columns(int first) {
    return reinterpret_cast<SwizzledTile<kRows, kCount>&>(chunks[first / kPanelColumns]);
  }
};

template <class Tile>
SUREKERN_DEVICE void clear_row(Tile& tile, int row) {
#pragma unroll 1
  for (int number = 0; number < 8 * Tile::kPanels; ++number) tile.chunk(row, number) = {};
}

/// The part of a tile that has data. The rest becomes 0, and is not read.
struct TileExtent {
  int first_row, end_row, columns;
};

/// Starts to fill a tile from `source.row(first)` on, whose rows are whole chunks on 16-byte boundaries.
/// `kThreads` threads call it, each with its number, and later `finish_copies`.
template <int kThreads, bool kUnrolls, class Tile, class Source>
SUREKERN_DEVICE void start_copying_rows(Tile& tile, const Source& source, int first, TileExtent extent,
                                        unsigned thread) {
  constexpr int kRowsAtOnce = kThreads / 8;
  const int own_row = thread / 8, own_chunk = thread % 8;
  const auto to = tile.place(own_row, own_chunk);
  const int first_step = extent.first_row - own_row, end_step = extent.end_row - own_row;
  constexpr int kCount = 16 / sizeof *source.row(0);
  const auto* from = source.row(first + own_row) + kCount * own_chunk;
#pragma unroll(kUnrolls ? Tile::kRows / kRowsAtOnce : 2)
  for (int step = 0; step < Tile::kRows; step += kRowsAtOnce) {
    const bool has_data = step >= first_step && step < end_step;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      start_copy(to.plus(step, 8 * panel), from + 8 * kCount * panel,
                 has_data && 8 * kCount * panel < extent.columns - kCount * own_chunk);
    }
    from += kRowsAtOnce * source.row_stride();
  }
}

/// The same for rows that lie anywhere.
template <int kThreads, class Tile, class Source>
SUREKERN_DEVICE void start_copying_scattered_rows(Tile& tile, const Source& source, int first,
                                                  TileExtent extent, unsigned thread) {
  const int own_chunk = thread % 8;
#pragma unroll 1
  for (int step = 0; step < Tile::kRows; step += kThreads / 8) {
    const int row = step + thread / 8;
    const auto* from = source.row(first + row);
    const bool has_data = row >= extent.first_row && row < extent.end_row;
    const int bytes = extent.columns * int(sizeof *from) - 16 * own_chunk;
    const auto to = tile.place(row, own_chunk);
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      start_copy(to.plus(0, 8 * panel), reinterpret_cast<const char*>(from) + 16 * own_chunk + 128 * panel,
                 has_data && 128 * panel < bytes);
    }
  }
}

/// The same for any strides and alignment, an element at a time, as T.
template <int kThreads, class T, class Tile, class Source>
SUREKERN_DEVICE void gather_rows(Tile& tile, const Source& source, int first, TileExtent extent, int thread) {
  constexpr int kChunks = 8 * Tile::kPanels, kCount = 16 / sizeof(T);
#pragma unroll 1
  for (int number = thread; number < Tile::kRows * kChunks; number += kThreads) {
    const int row = number / kChunks, chunk = number % kChunks;
    const int count = row >= extent.first_row && row < extent.end_row ? extent.columns - kCount * chunk : 0;
    const auto* from =
        count > 0 ? source.row(first + row) + kCount * chunk * source.column_stride() : nullptr;
    uint32_t words[4] = {};
#pragma unroll
    for (int column = 0; column < kCount; ++column, from += source.column_stride()) {
      if (column >= count) continue;
      if constexpr (std::is_same_v<T, float>) {
        words[column] = __float_as_uint(to_float(*from));
      } else {
        words[column / 2] |= uint32_t(sizeof *from == 1 ? from_float<T>(to_float(*from)).bits : from->bits)
                             << column % 2 * 16;
      }
    }
    tile.chunk(row, chunk) = {words[0], words[1], words[2], words[3]};
  }
}

}  // namespace surekern::detail
