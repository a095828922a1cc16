// Filling a tile of keys or values from a paged cache of any layout and type, where TMA alone cannot.
#pragma once

#include "surekern/cuda/float8_tile.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/cache.h"

namespace surekern::detail::fmha {

/// A warp's `kRows` rows of a tile, which are whole, aligned chunks on checked pages. Each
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
    const int column = lane_ % 8 * kCount;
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
            start_copy<kCount * sizeof(Stored)>(
                chunk(first + eight, step, panel) + landing(), from + 8 * kCount * panel,
                (live >> eight >> step & 1) && 8 * kCount * panel + column < extent.columns);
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
  /// The elements of a chunk.
  static constexpr int kCount = sizeof(Stored) == 4 ? 4 : 8;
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
/// are on pages, in whole, aligned chunks.
template <class T, int kThreads, class Tile, class Stored>
SUREKERN_DEVICE void start_filling(Tile& tile, const CacheRows<const Stored>& cache, bool is_wide, int first,
                                   TileExtent extent, unsigned thread) {
  constexpr bool kHasChunks = sizeof(T) == 2 || sizeof(Stored) == 4;
  if (!kHasChunks || !is_wide) return gather_rows<kThreads, T>(tile, cache, first, extent, thread);
  PagedRows<Tile, Tile::kRows / (kThreads / 32), Stored>(tile, thread).start_copying(cache, first, extent);
}

/// What wide rows of float8 need after that.
template <class T, int kThreads, class Tile>
SUREKERN_DEVICE void widen_filled(Tile& tile, unsigned thread) {
  PagedRows<Tile, Tile::kRows / (kThreads / 32), Float8>(tile, thread).template widen<T>();
}

}  // namespace surekern::detail::fmha
