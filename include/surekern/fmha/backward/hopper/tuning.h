// How the passes are laid out on Hopper.
#pragma once

#include "surekern/fmha/backward/passes.h"

namespace surekern::detail::fmha {

inline constexpr int kHopperOwnRows = 128;

/// A step is as long as the registers allow. With options, they must also hold a row of the mask.
template <class Body>
Status for_each_hopper_pass(const GradientProblem& problem, Body body) {
  const int size = greater(problem.head_size, problem.value_size);
  if (size > 128) return for_each_pass<256, kHopperOwnRows, 32, 32, true>(body);
  if (!kServedByPlainPasses.covers(features_of(problem))) {
    return size <= 64 ? for_each_pass<64, kHopperOwnRows, 64, 64, true>(body)
                      : for_each_pass<128, kHopperOwnRows, 64, 32, true>(body);
  }
  return size <= 64 ? for_each_pass<64, kHopperOwnRows, 128, 128, false>(body)
                    : for_each_pass<128, kHopperOwnRows, 128, 64, false>(body);
}

inline bool hopper_serves_gradients(const GradientProblem& problem) {
  const GradientAccess access = gradient_access(problem);
  for (int of_keys = 0; of_keys < 2; ++of_keys) {
    for (int member = 0; member < 2; ++member) {
      if (!access.reads[of_keys][member] || !access.writes[of_keys][member] ||
          !fits_tensor_map(problem.pair(of_keys, member), problem.batch, problem.length(of_keys),
                           problem.head_count(of_keys)))
        return false;
    }
  }
  return true;
}

}  // namespace surekern::detail::fmha
