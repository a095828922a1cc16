// Which arrays a kernel can move in wide pieces.
#pragma once

#include "surekern/core/strided.h"

namespace surekern::detail {

/// The strides that the tensor memory accelerator can follow.
inline bool fits_tensor_map(const Strided<4>& array, int64_t batch, int64_t length, int64_t heads) {
  const int64_t sizes[] = {batch, length, heads};
  for (int axis = 0; axis < 3; ++axis) {
    if (sizes[axis] > 1 && (array.strides[axis] <= 0 || array.strides[axis] >= int64_t{1} << 39))
      return false;
  }
  return bool(array);
}

/// Whether each row of `size` elements is whole, aligned accesses of `bytes`.
inline bool has_whole_accesses(const Strided<4>& array, int size, int bytes) {
  return array.has_aligned_runs(3, bytes) && size * size_of(array.dtype) % bytes == 0;
}

}  // namespace surekern::detail
