// What the gradients of the norms are, on either device.
//
// With n the normalised row, and dy the gradient of the output:
//
//   g = dy * weight        dx = (g - mean(g) - n * mean(g * n)) / deviation
//   dweight = sum over the rows of dy * n        dbias = sum over the rows of dy
//
// RMSNorm has no mean(g). The statistics are found again from the row, which has to be read anyway.
#pragma once

#include "surekern/core/part_sums.h"
#include "surekern/norm/args.h"

namespace surekern::detail::norm {

struct NormGradientProblem : NormRows<5> {
  /// The input is x or the total. The second input is the gate or the total's gradient, and the second
  /// gradient is the gate's or the residual's. All four have one type.
  enum { kInput, kSecond, kGradOut, kGradX, kGradSecond };
  enum { kWeightPlane, kBiasPlane };

  Strided<1> grad_weight, grad_bias;

  DType total_type() const { return arrays[kInput].dtype; }
  PartSums part_sums(int64_t parts, void* memory = nullptr) const {
    return {static_cast<float*>(memory), parts, width * groups, 2, {grad_weight, grad_bias}};
  }
};

/// What each column's gradient needs of its whole row.
struct alignas(16) RowGradient {
  float mean, inverse_deviation, offset;  ///< As in `RowStatistics`.
  float mean_g, mean_gn;                  ///< mean(g), if it counts, and mean(g * n).

  RowGradient() = default;
  SUREKERN_HOST_DEVICE RowGradient(const NormForm& form, const RowStatistics& row, float per_column,
                                   float sum_g, float sum_gn)
      : mean(row.mean),
        inverse_deviation(row.inverse_deviation),
        offset(row.offset),
        mean_g(form.centres ? rounded_product(sum_g, per_column) : 0.0f),
        mean_gn(rounded_product(sum_gn, per_column)) {}
};

}  // namespace surekern::detail::norm
