// What the gradients of rope are, on either device.
//
// With dy the gradient of the output, dn is dy turned back. Without a weight, that is the head's gradient,
// and the forward kernel finds it. With one, and n the normalised head:
//
//   g = dn * weight
//   dx = (g - n * mean(g * n)) / deviation
//   dweight = sum over the heads of dn * n
#pragma once

#include "surekern/core/part_sums.h"
#include "surekern/rope/problem.h"

namespace surekern::detail::rope {

/// `heads` go from the outputs' gradients to the inputs'. Each of them has a weight, or no heads.
struct RopeGradientProblem : RopeProblem {
  Strided<4> inputs[2];
  Strided<1> grad_weights[2];

  PartSums part_sums(int64_t parts, void* memory = nullptr) const {
    return {static_cast<float*>(memory), parts, size, 2, {grad_weights[0], grad_weights[1]}};
  }
};

/// On a GPU, each block has one.
inline constexpr int64_t kMostRopeParts = 512;

}  // namespace surekern::detail::rope
