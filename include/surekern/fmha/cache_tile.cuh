// Filling a tile of keys or values from a paged cache of any layout and type, where TMA alone cannot.
#pragma once

#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/tile.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/cache.h"

namespace surekern::detail::fmha {

/// Eight float8 elements as T, which holds each exactly.
template <class T>
SUREKERN_DEVICE uint4 widen_float8(uint2 bytes) {
  const auto high_half = [](uint32_t word) {  // unlike a shift, this takes no instruction
    uint16_t half;
    asm("{\n.reg .b16 low;\nmov.b32 {low, %0}, %1;\n}" : "=h"(half) : "r"(word));
    return half;
  };
  const Pack<Float16, 8> halves{{widen_float8_pair(bytes.x), widen_float8_pair(high_half(bytes.x)),
                                 widen_float8_pair(bytes.y), widen_float8_pair(high_half(bytes.y))}};
  if constexpr (std::is_same_v<T, Float16>) return bit_cast<uint4>(halves);
  return bit_cast<uint4>(Pack<T, 8>::of([&](int i) { return halves[i]; }));
}

/// A row of float8 that lies in every other panel, as TMA leaves it, becomes T in place. Going from its end,
/// nothing is overwritten before it is read.
template <class T, class Tile>
SUREKERN_DEVICE void widen_row(Tile& tile, int row) {
#pragma unroll 1
  for (int panel = Tile::kPanels - 1; panel >= 0; --panel) {
    const auto from = tile.place(row, panel / 2 * 16 + panel % 2 * 4), to = tile.place(row, 8 * panel);
    uint4 next = load_shared(from.plus(0, 3));
#pragma unroll
    for (int number = 3; number >= 0; --number) {
      const uint4 bytes = next;
      if (number > 0) next = load_shared(from.plus(0, number - 1));
      store_shared(to.plus(0, 2 * number + 1), widen_float8<T>({bytes.z, bytes.w}));
      store_shared(to.plus(0, 2 * number), widen_float8<T>({bytes.x, bytes.y}));
    }
  }
}

template <class Tile>
SUREKERN_DEVICE void clear_row(Tile& tile, int row) {
#pragma unroll 1
  for (int number = 0; number < 8 * Tile::kPanels; ++number) tile.chunk(row, number) = {};
}

/// A warp's `kRows` rows of a tile, which are whole, aligned chunks of eight elements on checked pages. Each
/// lane finds one row in 32, and eight lanes copy a row.
template <class Tile, int kRows, class Stored>
class PagedRows {
 public:
  SUREKERN_DEVICE PagedRows(Tile& tile, unsigned thread)
      : first_row_(thread / 32 * kRows),
        lane_(thread % 32),
        place_(tile.place(first_row_ + lane_ / 8, lane_ % 8)) {}

  /// Float8 lands in half of its chunk.
  SUREKERN_DEVICE void start_copying(const CacheRows<const Stored>& cache, int first_key,
                                     TileExtent extent) const {
    const unsigned page_size = unsigned(cache.table.page_size);
    const auto page_of = [&](int row) {
      const bool has_data = row < first_row_ + kRows && row >= extent.first_row && row < extent.end_row;
      return has_data ? cache.table.checked_page(cache.index, unsigned(first_key + row) / page_size) : -1;
    };
    const int column = lane_ % 8 * 8;
    int page = page_of(first_row_ + lane_);
#pragma unroll 1
    for (int first = 0; first < kRows; first += 32) {
      const int row = first_row_ + first + lane_;
      const Stored* own =
          cache.array.template at<const Stored>(page, unsigned(first_key + row) % page_size, cache.head);
      const unsigned live = __ballot_sync(kWholeWarp, page >= 0) >> lane_ / 8;
      page = page_of(row + 32);
#pragma unroll 1
      for (int eight = 0; eight < 32 && first + eight < kRows; eight += 8) {
#pragma unroll
        for (int step = 0; step < 8; step += 4) {
          const Stored* from = from_lane(own, eight + step + lane_ / 8) + column;
#pragma unroll
          for (int panel = 0; panel < Tile::kPanels; ++panel) {
            start_copy<8 * sizeof(Stored)>(
                chunk(first + eight, step, panel) + landing(), from + kPanelColumns * panel,
                (live >> eight >> step & 1) && kPanelColumns * panel + column < extent.columns);
          }
        }
      }
    }
  }

  /// In place, once this thread's own copies have finished.
  template <class T>
  SUREKERN_DEVICE void widen() const {
#pragma unroll 1
    for (int eight = 0; eight < kRows; eight += 8) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; panel += kPanelsAtOnce) {
        const auto own = [&](int i) { return chunk(eight, i % 2 * 4, panel + i / 2); };
        uint2 bytes[2 * kPanelsAtOnce];
#pragma unroll
        for (int i = 0; i < 2 * kPanelsAtOnce; ++i) bytes[i] = load_shared_pair(own(i) + landing());
#pragma unroll
        for (int i = 0; i < 2 * kPanelsAtOnce; ++i) store_shared(own(i), widen_float8<T>(bytes[i]));
      }
    }
  }

 private:
  static constexpr int kPanelsAtOnce = Tile::kPanels % 2 ? 1 : 2;
  static_assert(kRows % 8 == 0);

  /// The lane's, in row `step` (0 or 4) after its own among the eight from `eight` on.
  SUREKERN_DEVICE uint32_t chunk(int eight, int step, int panel) const {
    return place_.plus(step, 8 * panel) + 128 * eight;
  }

  /// Odd rows take the upper halves, which are in the other banks.
  SUREKERN_DEVICE int landing() const { return sizeof(Stored) == 1 ? lane_ & 8 : 0; }

  int first_row_, lane_;
  typename Tile::Place place_;
};

/// `kThreads` threads call it, each with its number, and later `finish_copies`. Rows are `is_wide` if they
/// are on pages, in whole, aligned chunks of eight elements.
template <class T, int kThreads, class Tile, class Stored>
SUREKERN_DEVICE void start_filling(Tile& tile, const CacheRows<const Stored>& cache, bool is_wide, int first,
                                   TileExtent extent, unsigned thread) {
  if (!is_wide) return gather_rows<kThreads, T>(tile, cache, first, extent, thread);
  PagedRows<Tile, Tile::kRows / (kThreads / 32), Stored>(tile, thread).start_copying(cache, first, extent);
}

/// What wide rows of float8 need after that.
template <class T, int kThreads, class Tile>
SUREKERN_DEVICE void widen_filled(Tile& tile, unsigned thread) {
  PagedRows<Tile, Tile::kRows / (kThreads / 32), Float8>(tile, thread).template widen<T>();
}

}  // namespace surekern::detail::fmha
