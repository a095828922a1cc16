// How a long run of elements is shared among the lanes of warps.
//
// A chunk is 16 bytes of input. A span is `kSpanChunks * lanes` neighbouring chunks, which a subwarp of
// `lanes` neighbouring lanes takes: lane l has chunks l, l + lanes, ... of it. Only indices count, never
// addresses.
#pragma once

#include "surekern/core/config.h"

namespace surekern::detail {

/// More keep more loads in flight, and cost registers.
inline constexpr int kSpanChunks = 4;

struct Spans {
  /// A power of two. Under 32 only if one span holds the whole run.
  int lanes;
  int64_t count;

  Spans() = default;
  Spans(int64_t length, int element_bytes) {
    const int64_t chunks = ceil_div<int64_t>(length * element_bytes, 16);
    // Two lanes make an access a whole 32-byte sector.
    const int64_t wanted = greater(ceil_div<int64_t>(chunks, kSpanChunks), lesser<int64_t>(chunks, 2));
    lanes = 1 << bits_for(lesser<int64_t>(wanted, 32));
    count = ceil_div<int64_t>(chunks, 32 * kSpanChunks);
  }

  /// A subwarp's `BounceBuffer` for chunks of `chunk_bytes`, after `lead_bytes` of what comes before the
  /// span.
  int buffer_bytes(int chunk_bytes, int lead_bytes = 0) const {
    const int vectors = ceil_div(kSpanChunks * lanes * chunk_bytes + lead_bytes, 16) + 1;
    // Small subwarps that are an odd multiple of their size apart use different banks.
    return 16 * (lanes < 8 ? (ceil_div(vectors, lanes) | 1) * lanes : vectors);
  }
};

}  // namespace surekern::detail
