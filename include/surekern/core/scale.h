// The scale of a float8 array: a value is what is stored, times the scale.
#pragma once

#include "surekern/core/strided.h"

namespace surekern::detail {

/// Its reciprocal is then finite too.
SUREKERN_HOST_DEVICE bool is_scale(float value) { return value >= 0x1p-126f && value < kInfinity; }

/// A number, or a float32 array. 1 if it was left out.
class Scale {
 public:
  Scale() = default;
  explicit Scale(const PerRow<float>& scale) : array_(scale.array), number_(scale.given ? scale.number : 1) {}

  /// NaN if it is out of range, which only an array on a GPU can be.
  SUREKERN_HOST_DEVICE float at(int64_t index) const {
    const float value = array_ ? *array_.at<const float>(index) : number_;
    return is_scale(value) ? value : kNaN;
  }

 private:
  Strided<1> array_;
  float number_ = 1;
};

}  // namespace surekern::detail
