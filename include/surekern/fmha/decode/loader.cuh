// A decoding warp's copies of K and V into its own stages of shared memory, through the page table if there
// is one.
#pragma once

#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/tile.cuh"
#include "surekern/fmha/decode/ranges.cuh"

namespace surekern::detail::fmha {

template <class Tile>
struct KeysAndValues {
  Tile k, v;
};

/// Lane l finds key l of each tile, so any page size costs the same.
///
/// A load would queue behind every copy in flight, so a table entry is itself copied, along with an earlier
/// tile.
template <class Tiles, class Tile>
class DecodingLoader {
 public:
  /// The first tile can start after `finish_copies`.
  SUREKERN_DEVICE DecodingLoader(const DecodingParams& params, int index, int kv_head, Interval<int> keys,
                                 int first_key, int step_keys)
      : problem_(params.problem),
        by_page_size_(params.plan.by_page_size),
        index_(index),
        kv_head_(kv_head),
        keys_(keys),
        key_(first_key + threadIdx.x % Tiles::kKeys),
        step_keys_(step_keys) {
#pragma unroll
    for (int tile = 0; tile < kAhead; ++tile) start_entry(tile, key_ + tile * step_keys_);
  }

  /// Once the copies of the tile `kAhead` before have finished. Keys that no query sees become zeros, as do
  /// those on a bad page.
  SUREKERN_DEVICE void start_next(KeysAndValues<Tile>& tiles) {
    const uint2 entry = problem_.pages ? entry_at(turn_) : uint2{index_, 0};
    const bool is_live = keys_.holds(key_),
               is_page = !problem_.pages || (entry.y == 0 && entry.x < unsigned(problem_.pages.pages));
    met_bad_page_ |= is_live && !is_page;
    const unsigned live = __ballot_sync(kWholeWarp, is_live && is_page), slot = by_page_size_.remainder(key_);
    start_rows(tiles.k, problem_.k.at<const Stored>(entry.x, slot, kv_head_), live, problem_.head_size);
    start_rows(tiles.v, problem_.v.at<const Stored>(entry.x, slot, kv_head_), live, problem_.value_size);
    start_entry(turn_, key_ + kAhead * step_keys_);
    key_ += step_keys_;
    turn_ = turn_ + 1 == kAhead ? 0 : turn_ + 1;
  }

  /// In this lane.
  SUREKERN_DEVICE bool met_bad_page() const { return met_bad_page_; }

 private:
  using Stored = typename Tiles::Stored;
  static constexpr int kAhead = Tiles::kEntriesAhead;

  /// The thread's own, as 64 bits.
  static SUREKERN_DEVICE uint2& entry_at(int turn) {
    __shared__ uint2 entries[kAhead][kDecodingThreads];
    return entries[turn][threadIdx.x];
  }

  SUREKERN_DEVICE void start_entry(int turn, int key) const {
    if (!problem_.pages) return;
    const Strided<2>& entries = problem_.pages.entries;
    const bool is_wide = entries.dtype == DType::int64;
    const unsigned* words = entries.at<const unsigned>() +
                            entries.offset(index_, by_page_size_.quotient(key)) * (is_wide ? 2 : 1);
    start_copy<4>(shared_address(&entry_at(turn).x), words, keys_.holds(key));
    start_copy<4>(shared_address(&entry_at(turn).y), words + 1, keys_.holds(key) && is_wide);
  }

  /// Eight lanes copy a row, from the address that its own lane has.
  static SUREKERN_DEVICE void start_rows(Tile& tile, const Stored* own, unsigned live, int size) {
    const int own_row = threadIdx.x % 32 / 8, own_chunk = threadIdx.x % 8;
    const auto to = tile.place(own_row, own_chunk);
    const int bytes = size * int(sizeof(Stored)) - 16 * own_chunk;
#pragma unroll
    for (int step = 0; step < Tiles::kKeys; step += 4) {
      const auto* from = reinterpret_cast<const char*>(from_lane(own, step + own_row)) + 16 * own_chunk;
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const bool reads = (live >> own_row >> step & 1) && (!Tiles::kOptions || 128 * panel < bytes);
        start_copy(to.plus(step, 8 * panel), from + 128 * panel, reads, evict_first());
      }
    }
  }

  const AttentionProblem& problem_;
  const Divisor& by_page_size_;  // a dense cache has one page for each sequence
  unsigned index_, kv_head_;
  Interval<int> keys_;
  int key_, step_keys_, turn_ = 0;
  bool met_bad_page_ = false;
};

}  // namespace surekern::detail::fmha
