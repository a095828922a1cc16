// The form in which kernels get a rope call.
//
// A head is ceil(D / 2) pairs of columns. The first R / 2 turn, and the others are paired only so that all
// the work has one shape.
#pragma once

#include "surekern/core/statistics.h"
#include "surekern/core/strided.h"

namespace surekern::detail::rope {

/// A block of a GPU holds a head.
inline constexpr int kMaxRopeHeadSize = 1024;

/// The queries or the keys. Packed arrays have a batch axis of size 1 here.
struct Heads {
  Strided<4> in, out;
  Strided<1> weight;
  int64_t count;  ///< For each token. 0 if the array was left out.
};

struct Token {
  int64_t sequence, index;
};

struct RopeProblem {
  Heads heads[2];
  /// (batch, L, R / 2), or with positions (1, rows, R / 2).
  Strided<3> cos, sin;
  Strided<2> positions;
  int64_t table_rows, length, tokens;
  int size, turned_pairs;
  bool interleaved;
  float direction;  ///< -1 turns back, as the backward pass does.
  RowForm form;
  float weight_offset;

  SUREKERN_HOST_DEVICE int pairs() const { return (size + 1) / 2; }
  bool normalises() const { return heads[0].weight || heads[1].weight; }

  SUREKERN_HOST_DEVICE Token token(int64_t number) const {
    const Division place = divide(number, length);
    return {place.quotient, place.remainder};
  }

  struct Columns {
    int first, second;  ///< The second is `size` for the last pair of an odd head.
  };

  SUREKERN_HOST_DEVICE Columns columns_of(int pair) const {
    if (interleaved) return {2 * pair, 2 * pair + 1};
    return pair < turned_pairs ? Columns{pair, turned_pairs + pair}
                               : Columns{turned_pairs + pair, pairs() + pair};
  }
};

}  // namespace surekern::detail::rope
