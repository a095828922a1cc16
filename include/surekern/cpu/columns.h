// Weights and biases of any type and stride, as contiguous floats.
#pragma once

#include "surekern/core/strided.h"
#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"

namespace surekern::detail {
inline namespace SUREKERN_ISA {

/// Points `floats` at the columns themselves if it can, and otherwise at a copy in `buffer`.
inline Status columns_as_floats(const Strided<1>& columns, int64_t count, FloatBuffer& buffer,
                                const float*& floats) {
  floats = columns.at<const float>();
  if (!columns || (columns.dtype == DType::float32 && columns.strides[0] == 1)) return {};
  SUREKERN_TRY(buffer.allocate(round_up<int64_t>(count, kLanes)));
  copy_as_floats(columns.data, columns.dtype, 0, columns.strides[0], count, buffer.data());
  floats = buffer.data();
  return {};
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
