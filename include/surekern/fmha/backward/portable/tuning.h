// How the portable passes are laid out on a GPU.
#pragma once

#include "surekern/fmha/backward/passes.h"

namespace surekern::detail::fmha {

inline constexpr int kPortableOwnRows = 64;

/// Each fits the 99 KiB of the smallest GPUs.
template <class Body>
Status for_each_portable_pass(const GradientProblem& problem, Body body) {
  const int size = greater(problem.head_size, problem.value_size);
  if (size <= 64) return for_each_pass<64, kPortableOwnRows, 64, 64, true>(body);
  if (size <= 128) return for_each_pass<128, kPortableOwnRows, 64, 32, true>(body);
  return for_each_pass<256, kPortableOwnRows, 32, 32, true>(body);
}

}  // namespace surekern::detail::fmha
