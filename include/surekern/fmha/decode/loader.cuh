// A decoding warp's copies of K and V into its own stages of shared memory, through the page table if there is one.
#pragma once

#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/tile.cuh"
#include "surekern/fmha/decode/ranges.cuh"

namespace surekern::detail {

template <class Tile>
struct KeysAndValues {
  Tile k, v;
};

/// Lane l finds key l of each tile, so any page size costs the same. It reads its table entry a tile ahead.
template <class Tiles, class Tile>
class DecodingLoader {
 public:
  SUREKERN_DEVICE DecodingLoader(const AttentionProblem& problem, int index, int kv_head, KeyRange<int> keys, int first_key, int step_keys)
      : problem_(problem), index_(index), kv_head_(kv_head), keys_(keys), key_(first_key + threadIdx.x % Tiles::kKeys), step_keys_(step_keys) {
    look_up();
  }

  /// Keys that no query sees become zeros, as do those on a bad page.
  SUREKERN_DEVICE void start_next(KeysAndValues<Tile>& tiles) {
    const bool is_live = keys_.holds(key_), is_page = !problem_.pages || problem_.pages.is_page(page_);
    met_bad_page_ |= is_live && !is_page;
    const unsigned live = __ballot_sync(kWholeWarp, is_live && is_page);
    const Stored *k = problem_.k.at<const Stored>(page_, slot_, kv_head_), *v = problem_.v.at<const Stored>(page_, slot_, kv_head_);
    key_ += step_keys_;
    look_up();
    start_rows(tiles.k, k, live, problem_.head_size);
    start_rows(tiles.v, v, live, problem_.value_size);
  }

  SUREKERN_DEVICE void prefetch_next() {
    const bool is_live = keys_.holds(key_) && (!problem_.pages || problem_.pages.is_page(page_));
    const Stored *k = problem_.k.at<const Stored>(page_, slot_, kv_head_), *v = problem_.v.at<const Stored>(page_, slot_, kv_head_);
    key_ += step_keys_;
    look_up();
    constexpr int kLine = 128 / sizeof(Stored), kLanesPerKey = 32 / Tiles::kKeys;
#pragma unroll
    for (int line = 0; line < Tiles::kRowBytes / 128; line += kLanesPerKey) {
      const int column = (line + threadIdx.x % 32 / Tiles::kKeys) * kLine;
      if (is_live && column < problem_.head_size) prefetch_to_l2(k + column);
      if (is_live && column < problem_.value_size) prefetch_to_l2(v + column);
    }
  }

  /// In this lane.
  SUREKERN_DEVICE bool met_bad_page() const { return met_bad_page_; }

 private:
  using Stored = typename Tiles::Stored;

  SUREKERN_DEVICE void look_up() {
    page_ = index_;
    slot_ = key_;
    if (!problem_.pages || !keys_.holds(key_)) return;
    const unsigned size = unsigned(problem_.pages.page_size), place = unsigned(key_) / size;
    slot_ = key_ - place * size;
    page_ = load_index(problem_.pages.entries, problem_.pages.entries.offset(index_, place));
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
        start_copy(to.plus(step, 8 * panel), from + 128 * panel, (live >> own_row >> step & 1) && 128 * panel < bytes);
      }
    }
  }

  const AttentionProblem& problem_;
  int index_, kv_head_;
  KeyRange<int> keys_;
  int key_, step_keys_;
  int64_t page_;
  int slot_;
  bool met_bad_page_ = false;
};

}  // namespace surekern::detail
