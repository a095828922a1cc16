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

/// Numbers the places of the first three axes, skipping those that `mask` broadcasts, with `each` numbers to
/// a place. Returns how many that makes.
template <int kAxes>
int64_t number_mask_places(const Strided<4>& mask, const int64_t (&sizes)[3], int64_t each,
                           Strided<kAxes>& numbered) {
  for (int axis = 2; axis >= 0; --axis) {
    if (mask.strides[axis] == 0) continue;
    numbered.strides[axis] = each;
    each *= sizes[axis];
  }
  return each;
}

struct MaskPlace {
  int64_t of[3], rest;
};

/// The reverse of `number_mask_places`.
template <int kAxes>
SUREKERN_DEVICE MaskPlace mask_place_of(const Strided<kAxes>& numbered, int64_t number) {
  MaskPlace place{{0, 0, 0}, number};
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    if (numbered.strides[axis] == 0) continue;
    const Division split = divide(place.rest, numbered.strides[axis]);
    place.of[axis] = split.quotient;
    place.rest = split.remainder;
  }
  return place;
}

template <class Entry>
struct MaskChunk {
  static constexpr int kCount = 16 / sizeof(Entry);
  Entry entries[kCount];

  static SUREKERN_DEVICE bool is_whole(const Entry* from, int64_t stride, int count) {
    return stride == 1 && count >= kCount && reinterpret_cast<uintptr_t>(from) % 16 == 0;
  }

  /// Past `count` entries, the last repeats.
  static SUREKERN_DEVICE uint4 load(const Entry* from, int64_t stride, int count) {
    if (is_whole(from, stride, count)) return *reinterpret_cast<const uint4*>(from);
    MaskChunk chunk;
#pragma unroll
    for (int i = 0; i < kCount; ++i) chunk.entries[i] = from[lesser(i, count - 1) * stride];
    return bit_cast<uint4>(chunk);
  }
};

/// By a whole warp.
template <class Entry>
SUREKERN_DEVICE MaskSpan summarise_mask_row(const Entry* row, int64_t stride, int keys) {
  constexpr int kRun = MaskChunk<Entry>::kCount;
  SpanOfFlags flags;
#pragma unroll 2
  for (int first = threadIdx.x % 32 * kRun; first < keys; first += 32 * kRun) {
    const auto chunk =
        bit_cast<MaskChunk<Entry>>(MaskChunk<Entry>::load(row + first * stride, stride, keys - first));
    uint32_t seen = 0, clear = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float term = ScoreRule::mask_term(chunk.entries[i]);
      seen |= uint32_t{term != -kInfinity} << i;
      clear |= uint32_t{term == 0} << i;
    }
    const uint32_t in_row = (1u << lesser(keys - first, kRun)) - 1;
    flags.add(first, seen & in_row, clear & in_row);
  }
  return flags.of_warp();
}

}  // namespace surekern::detail::fmha
