// The gradients of weights and biases, which are sums over a whole batch.
//
// Each part of the batch has one owner, which leaves its sums in scratch memory. A second step adds the parts
// in a fixed order, so no atomic is needed.
#pragma once

#include "surekern/core/strided.h"

namespace surekern::detail {

struct PartSums {
  static constexpr int kMostPlanes = 9;

  /// (parts, planes, columns)
  float* data = nullptr;
  int64_t parts = 0, columns = 0;
  int planes = 0;
  /// Where each plane's totals go. A plane without one need not be written.
  Strided<1> totals[kMostPlanes];
  /// If not 0, a plane's totals are a matrix with this many columns.
  int64_t row_length = 0, row_stride = 0;

  int64_t floats() const { return parts * planes * columns; }
  bool is_wanted() const {
    for (const Strided<1>& total : totals) {
      if (total) return true;
    }
    return false;
  }

  SUREKERN_HOST_DEVICE float* at(int64_t part, int plane, int64_t column) const {
    return data + (part * planes + plane) * columns + column;
  }

  SUREKERN_HOST_DEVICE void store_total(int plane, int64_t column, float total) const {
    const Division place = row_length ? divide(column, row_length) : Division{0, column};
    const Strided<1>& to = totals[plane];
    store_float(to.data, to.dtype, place.quotient * row_stride + to.offset(place.remainder), total);
  }
};

}  // namespace surekern::detail
