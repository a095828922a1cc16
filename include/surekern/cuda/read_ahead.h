// Where a kernel's blocks go through an array in order, each starts to bring into L2 what a later one will
// read. Memory then stays busy while the threads compute, however few of them fit on a multiprocessor.
#pragma once

#include "surekern/core/device.h"
#include "surekern/core/overlap.h"

namespace surekern::detail {

/// Over all of a kernel's inputs. Enough to hide the latency of memory; four times as much is slower than
/// none.
inline constexpr int64_t kReadAheadBytes = 2 << 20;
/// Most of a smaller array is on its way as soon as the first blocks start.
inline constexpr int64_t kLeastReadAheadArray = 16 << 20;

/// By default no block reads ahead.
struct ReadAhead {
  static constexpr int kFractionBits = 12;

  uint64_t first = 0;
  /// Those whose share lies inside the array.
  uint32_t blocks = 0;
  /// From one block's share to the next, with a fraction; and the whole chunks that cover a share.
  uint32_t step = 0, bytes = 0;

  ReadAhead() = default;
  /// For one of `inputs` arrays, which has no gaps and of which `all_blocks` take equal shares.
  ReadAhead(Extent array, int64_t all_blocks, int inputs = 1) {
    constexpr int64_t kLargestShare = 1 << 16;
    const int64_t size = array.last + 1 - array.first, distance = kReadAheadBytes / inputs;
    if (size < kLeastReadAheadArray || all_blocks > kMaxGridBlocks || size > all_blocks * kLargestShare)
      return;
    first = uint64_t(array.first + distance);
    step = uint32_t((size << kFractionBits) / all_blocks);
    bytes = round_up((step >> kFractionBits) + 16, 16u);
    blocks = uint32_t(((size - distance - bytes) << kFractionBits) / step);
  }

  SUREKERN_HOST_DEVICE uint64_t address(uint32_t block) const {
    return (first + (uint64_t{block} * step >> kFractionBits)) & ~uint64_t{15};
  }
};

}  // namespace surekern::detail
