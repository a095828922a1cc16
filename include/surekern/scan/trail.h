// The backward pass on a GPU cuts sequences into spans. It walks each sequence in both directions, and what
// it leaves on the way lets every span find its gradients by itself.
#pragma once

#include "surekern/scan/problem.h"

namespace surekern::detail::scan {

/// Why a kernel walks the tokens: for the scan itself, for the states again, or in reverse for their
/// gradients.
enum class Walk { scan, states, changes };

SUREKERN_HOST_DEVICE constexpr int direction_of(Walk walk) { return walk == Walk::changes ? -1 : 1; }

/// The tokens of a span on the tensor cores. Longer ones keep fewer states, and have more pairs of tokens.
SUREKERN_HOST_DEVICE constexpr int span_of(Rule rule) { return rule == Rule::delta ? 64 : 128; }

/// A state, or its gradient, for each head wherever two spans meet.
struct Boundaries {
  char* data;
  int span_bits, heads;
  int64_t head_bytes, slots_a_row, first_edge;

  /// Before `token`. Boundaries are at least a span apart, also those of packed sequences.
  SUREKERN_HOST_DEVICE char* inside(int64_t index, int64_t token, int head) const {
    return at(index * slots_a_row + (token >> span_bits) - 1, head);
  }
  /// Where a walk of the chunked kernel starts, if it is given a state.
  SUREKERN_HOST_DEVICE char* at_edge(int64_t sequence, int head) const {
    return at(first_edge + sequence, head);
  }

 private:
  SUREKERN_HOST_DEVICE char* at(int64_t slot, int head) const {
    return data + (slot * heads + head) * head_bytes;
  }
};

/// Eight channels of one token.
struct alignas(16) KeptRow {
  uint32_t words[4];
};

/// The delta rule's e or du, as (head, slice of channels, strip, token): see chunked/kept.cuh.
struct KeptValues {
  static constexpr int kStrips = 4;

  KeptRow* rows;
  int slices;
  int64_t tokens;

  SUREKERN_HOST_DEVICE KeptRow* at(int head, int slice, int64_t token) const {
    return rows + (int64_t{head} * slices + slice) * kStrips * tokens + token;
  }
};

struct Trail {
  Boundaries states;
  KeptValues values;
  /// For the gate's gradient, which takes the place of the outputs.
  Strided<4> grad_out;
};

}  // namespace surekern::detail::scan
