// Sequences that are packed end to end. Whatever the offsets hold, what follows from them is in bounds.
#pragma once

#include "surekern/core/interval.h"
#include "surekern/core/strided.h"

namespace surekern::detail {

/// The offsets of packed sequences. False for a padded batch.
struct Packing {
  Strided<1> offsets;
  int64_t sequences = 0, tokens = 0;

  Packing() = default;
  Packing(const Array& cu_seqlens, int64_t all_tokens)
      : offsets(cu_seqlens),
        sequences(cu_seqlens ? cu_seqlens.shape[0] - 1 : 0),
        tokens(all_tokens),
        given_(cu_seqlens) {}

  SUREKERN_HOST_DEVICE explicit operator bool() const { return given_; }
  SUREKERN_HOST_DEVICE int64_t bound(int64_t number) const {
    return greater<int64_t>(lesser(offsets.integer(number), tokens), 0);
  }

  /// Number `sequences` is the tokens after the last.
  SUREKERN_HOST_DEVICE Interval<int64_t> tokens_of(int64_t number) const {
    return {bound(number), number == sequences ? tokens : bound(number + 1)};
  }

  SUREKERN_HOST_DEVICE int64_t sequence_of(int64_t token) const {
    int64_t number = 0;
    SUREKERN_KEEP_ROLLED
    for (int64_t last = sequences; number < last;) {
      const int64_t middle = (number + last + 1) >> 1;
      offsets.integer(middle) > token ? last = middle - 1 : number = middle;
    }
    return number;
  }

  /// Tiles of `tile_rows` rows, with `group` rows a token, are numbered without knowing the lengths: each
  /// sequence gets room for one tile more than its share. Some numbers therefore name no rows. The tokens
  /// after the last sequence count as one more.
  SUREKERN_HOST_DEVICE int64_t tiles(int tile_rows, int64_t group = 1) const {
    return tokens * group / tile_rows + sequences + 1;
  }

  struct Place {
    int64_t number, tile;
  };

  SUREKERN_HOST_DEVICE Place place(int64_t tile, int tile_rows, int64_t group = 1) const {
    int64_t number = 0, first_tile = 0;
    SUREKERN_KEEP_ROLLED
    for (int64_t last = sequences; number < last;) {
      const int64_t middle = (number + last + 1) >> 1;
      const int64_t start = int64_t(uint64_t(bound(middle) * group) / unsigned(tile_rows)) + middle;
      if (start > tile) {
        last = middle - 1;
      } else {
        number = middle;
        first_tile = start;
      }
    }
    return {number, tile - first_tile};
  }

 private:
  bool given_ = false;
};

}  // namespace surekern::detail
