// From a row's sums to its mean and deviation, on either device.
//
// One pass over the values and their squares serves most rows. A row is rough if that would lose precision:
// its mean is large beside its deviation, or its squares leave float32's range. It then gets a second pass,
// about that mean and in another unit. The row alone decides, so its bits do not depend on its neighbours.
#pragma once

#include <cmath>

#include "surekern/core/config.h"

namespace surekern::detail {

/// What a row's statistics depend on, besides its values.
struct RowForm {
  int64_t width;
  float eps;
  bool centres;
  /// False if what a kernel holds after its first pass is no longer the row.
  bool may_read_again;
};

struct Moments {
  float sum = 0, squares = 0;

  SUREKERN_HOST_DEVICE Moments operator+(Moments other) const {
    return {sum + other.sum, squares + other.squares};
  }
};

/// A value becomes `(value - mean) * inverse_deviation + offset`. The offset holds the whole of a small mean,
/// and of a rough row's what rounding took from it.
struct RowStatistics {
  float mean, inverse_deviation;
  float offset = 0;
  bool is_rough;
  /// The second pass sums `(value - mean) * unit`.
  float unit;

  /// `per_column` is 1 over the width.
  SUREKERN_HOST_DEVICE RowStatistics(const RowForm& form, float per_column, Moments raw) {
    // Whether a sum of -0 stayed so depends on the zeros that padded it.
    mean = form.centres ? rounded_product(raw.sum + 0.0f, per_column) : 0.0f;
    const float mean_square = rounded_product(raw.squares, per_column),
                square_of_mean = rounded_product(mean, mean);
    const float variance = mean_square - square_of_mean;
    inverse_deviation = inverse_root(variance + form.eps);
    unit = raw.squares > 0x1p120f ? 0x1p-80f : mean_square + form.eps < 0x1p-100f ? 0x1p80f : 1.0f;
    is_rough = (unit != 1 || 4 * square_of_mean > variance) && form.may_read_again;
    if (is_rough) return;
    offset = -rounded_product(mean, inverse_deviation);
    mean = 0;
  }

  SUREKERN_HOST_DEVICE void refine(const RowForm& form, Moments centred) {
    const float width = float(form.width), shift = form.centres ? centred.sum / width : 0.0f;
    const float variance = centred.squares / width - rounded_product(shift, shift);
    const float eps = rounded_product(form.eps * unit, unit);
    inverse_deviation = variance <= 0 ? inverse_root(form.eps) : inverse_root(variance + eps) * unit;
    const float correction = shift / unit, rough_mean = mean;
    mean += correction;
    offset = -rounded_product(correction - (mean - rough_mean), inverse_deviation);
  }

 private:
  static SUREKERN_HOST_DEVICE float inverse_root(float value) {
#ifdef __CUDA_ARCH__
    return rsqrtf(value);
#else
    return 1 / std::sqrt(value);
#endif
  }
};

}  // namespace surekern::detail
