// A summary of one row of the mask. Padding, causal and window masks hide all but one run of keys, and then
// it says as much as the row.
#pragma once

#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/workspace.h"

namespace surekern::detail::fmha {

struct alignas(16) MaskSpan {
  Interval<int> seen;   ///< Every other key is hidden.
  Interval<int> clear;  ///< The mask leaves these scores as they are.
};
static_assert(sizeof(MaskSpan) == kWorkspaceUnit);

/// Gathers a `MaskSpan` from a flag of each kind for each place. A lane adds its places in rising order.
class SpanOfFlags {
 public:
  /// Bit i is the flag of place `first + i`.
  SUREKERN_DEVICE void add(int first, uint32_t seen, uint32_t clear) {
    include(span_.seen, first, seen);
    include(span_.clear, first, clear);
    clear_count_ += __popc(clear);
  }

  /// By the whole warp. Clear places count only if they are one run.
  SUREKERN_DEVICE MaskSpan of_warp() const {
    const auto joined = [](Interval<int> range) {
      return Interval<int>{__reduce_min_sync(kWholeWarp, range.begin),
                           __reduce_max_sync(kWholeWarp, range.end)};
    };
    const Interval<int> seen = joined(span_.seen), clear = joined(span_.clear);
    return {seen,
            __reduce_add_sync(kWholeWarp, clear_count_) == clear.end - clear.begin ? clear : Interval<int>{}};
  }

 private:
  /// Past any place that the tensor core kernels meet.
  static constexpr int kNone = 1 << 30;

  static SUREKERN_DEVICE void include(Interval<int>& range, int first, uint32_t bits) {
    if (bits) range = {lesser(range.begin, first + __ffs(bits) - 1), first + 32 - __clz(bits)};
  }

  MaskSpan span_{{kNone, 0}, {kNone, 0}};
  int clear_count_ = 0;
};

/// By a whole warp.
template <class Entry>
SUREKERN_DEVICE MaskSpan summarise_mask_row(const Entry* row, int64_t stride, int keys) {
  constexpr int kRun = 16 / sizeof(Entry);
  const bool is_wide = stride == 1 && reinterpret_cast<uintptr_t>(row) % 16 == 0;
  SpanOfFlags flags;
#pragma unroll 2
  for (int first = threadIdx.x % 32 * kRun; first < keys; first += 32 * kRun) {
    Entry entries[kRun];
    if (is_wide && first + kRun <= keys) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(row + first);
      __builtin_memcpy(entries, &chunk, sizeof chunk);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) entries[i] = row[lesser(first + i, keys - 1) * stride];
    }
    uint32_t seen = 0, clear = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float term = ScoreRule::mask_term(entries[i]);
      seen |= uint32_t{term != -kInfinity} << i;
      clear |= uint32_t{term == 0} << i;
    }
    const uint32_t in_row = (1u << lesser(keys - first, kRun)) - 1;
    flags.add(first, seen & in_row, clear & in_row);
  }
  return flags.of_warp();
}

}  // namespace surekern::detail::fmha
