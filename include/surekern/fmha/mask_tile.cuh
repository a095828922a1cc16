// A warp's 16 rows of the mask for one tile of keys, on their way through shared memory.
//
// The four lanes that share two rows of scores also bring those rows of the mask, so they wait for nobody
// else.
#pragma once

#include "surekern/cuda/mma.cuh"
#include "surekern/fmha/query_tile.cuh"

namespace surekern::detail::fmha {

template <class Tiles>
class MaskTile {
  using Scores = Accumulator<Tiles::kKeys>;

 public:
  /// `memory` is the block's shared memory, `number` counts its sets of 16 rows, and `row` is this one's
  /// first.
  SUREKERN_DEVICE MaskTile(const TensorCoreParams& params, const QueryTile<Tiles>& tile, void* memory,
                           int number, int row)
      : problem_(params.problem),
        staging_(params.mask_staging),
        tile_(tile),
        lane_(fresh_thread_number() % 32),
        row_(row + lane_ / 4) {
    own_ = static_cast<char*>(memory) + staging_.offset +
           (number * staging_.warp_rows() + lane_ / 4) * staging_.pitch;
  }

  /// Copies whole, aligned chunks, so a row lands as far into its first chunk as it lies in memory.
  SUREKERN_DEVICE void start(int first_key) const {
    if (!staging_.copies) return;
    __syncwarp();  // the last tile has been read
    const int bytes = lesser(int(problem_.k_length) - first_key, Tiles::kKeys) * staging_.entry_bytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* const row = copied_row(half, first_key);
      const int skew = reinterpret_cast<uintptr_t>(row) % 16, own = lane_ % 4 * 16;
      const uint32_t to = shared_address(own_ + 8 * half * staging_.pitch);
      const char* const from = row - skew;
      const int room = int(lesser<int64_t>(staging_.end_of_mask - from, 1024)),
                end = lesser(skew + bytes, room & -16);
#pragma unroll
      for (int at = 0; at <= Tiles::kKeys * int(sizeof(float)); at += 64)
        start_copy_if(at < end - own, to + own + at, from + own + at);
      // The array's last chunk may not be whole.
      if (!__any_sync(kWholeWarp, end < skew + bytes)) continue;
#pragma unroll 1
      for (int four = 0; four < 16; four += 4) {
        const int at = lesser(end + four + int(lane_ % 4), skew + bytes - 1);
        const char entry = from[at];
        if (end + four + int(lane_ % 4) < skew + bytes) own_[8 * half * staging_.pitch + at] = entry;
      }
    }
  }

  /// scores = scores * factor + mask, once every lane's copies have finished. A boolean mask has no factor.
  SUREKERN_DEVICE void add_to(Scores& scores, float factor, int first_key) const {
    dispatch_mask(problem_.mask.dtype, [&](auto type) {
      using Entry = typename decltype(type)::type;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Entry* entries = row_in_shared<Entry>(half, first_key) + lane_ % 4 * 2;
        add_rows<Entry>(scores, {half, half + 1}, factor, entries,
                        [](const Entry* row, int, int column) { return row[column]; });
      }
    });
  }

  /// The same for rows that lie at the start of their places, and so in aligned pairs.
  SUREKERN_DEVICE void add_aligned_to(Scores& scores, float factor) const {
    const auto add = [&](auto type) {
      using Entry = typename decltype(type)::type;
      constexpr int kPitch = Tiles::kKeys + 16 / sizeof(Entry);
      struct alignas(2 * sizeof(Entry)) Pair {
        Entry entries[2];
      };
      add_rows<Entry>(scores, {0, 2}, factor, reinterpret_cast<const Entry*>(own_) + lane_ % 4 * 2,
                      [](const Entry* rows, int half, int column) {
                        const Pair pair =
                            reinterpret_cast<const Pair*>(rows)[(8 * half * kPitch + column) / 2];
                        return pair.entries[column % 2];
                      });
    };
    dispatch_mask(problem_.mask.dtype, add);
  }

 private:
  /// `ScoreRule::with_mask`. Most biases hide nothing, and then need no selection. Unsigned, -inf has the
  /// highest bits but for NaN.
  template <class Entry, class Read>
  static SUREKERN_DEVICE void add_rows(Scores& scores, Interval<int> halves, float factor,
                                       const Entry* entries, Read read) {
    const auto for_each_score = [&](auto change) {
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        if (halves.holds(Scores::half_of(i)))
          change(scores.values[i],
                 ScoreRule::mask_term(read(entries, Scores::half_of(i), Scores::column_of(i))), i % 2);
      }
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i)
        asm volatile("" : "+f"(scores.values[i]));  // or entries would wait in registers
    };
    if constexpr (!std::is_same_v<Entry, uint8_t>) {
      uint32_t highest = 0, waiting = 0;
      for_each_score([&](float& score, float term, bool is_second) {
        score = fmaf(score, factor, term);
        if (is_second) highest = __vimax3_u32(highest, waiting, __float_as_uint(term));
        waiting = __float_as_uint(term);
      });
      if (!__any_sync(kWholeWarp, highest >= __float_as_uint(-kInfinity))) return;
      entries = held_in_register(entries);  // so that they are read again, not kept
    }
    for_each_score([](float& score, float term, bool) { score = term == -kInfinity ? -kInfinity : score; });
  }

  SUREKERN_DEVICE auto place_of(int half) const {
    return tile_.row_of(lesser(row_ + 8 * half, tile_.queries - 1));
  }

  SUREKERN_DEVICE const char* copied_row(int half, int first_key) const {
    const auto own = place_of(half);
    return tile_.mask + int64_t{own.head} * staging_.head_step + int64_t{own.query} * staging_.row_step +
           int64_t{first_key} * staging_.entry_bytes;
  }

  /// Past the last key it holds anything. A row that is not copied is gathered now, an entry at a time.
  template <class Entry>
  SUREKERN_DEVICE const Entry* row_in_shared(int half, int first_key) const {
    if (staging_.copies) {
      const unsigned skew = reinterpret_cast<uintptr_t>(copied_row(half, first_key)) % 16;
      return reinterpret_cast<const Entry*>(own_ + 8 * half * staging_.pitch + skew);
    }
    Entry* const to = reinterpret_cast<Entry*>(own_);
    const auto own = place_of(half);
    const Entry* const from =
        reinterpret_cast<const Entry*>(tile_.mask) + problem_.mask.offset(0, own.head, own.query);
    const int first = first_key - tile_.first_masked_key, last = tile_.keys.end - 1 - tile_.first_masked_key;
    __syncwarp();  // the last row has been read
#pragma unroll 2
    for (int four = 0; four < Tiles::kKeys; four += 4) {
      const int key = four + lane_ % 4, column = lesser(first + key, last);
      to[key] = from[greater(column, 0) * problem_.mask.strides[3]];
      if constexpr (std::is_same_v<Entry, uint8_t>) to[key] |= column < 0;  // before a tree
    }
    __syncwarp();  // and this one is whole
    return to;
  }

  const AttentionProblem& problem_;
  const MaskStaging& staging_;
  const QueryTile<Tiles>& tile_;
  unsigned lane_;
  int row_;  // the first of the thread's two
  char* own_;
};

}  // namespace surekern::detail::fmha
