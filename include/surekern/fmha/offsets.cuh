// The last kernel of either pass over packed sequences: see cuda/bad_offsets.cuh.
#pragma once

#include "surekern/cuda/bad_offsets.cuh"
#include "surekern/fmha/args.h"

namespace surekern::detail::fmha {

template <class T, class... Results>
Status spoil_if_offsets_are_bad(const AttentionArgs<T>& args, const AttentionProblem& problem, Cuda cuda,
                                const Results&... results) {
  const bool serves_keys = !args.cu_seqlens_k && !problem.pages;
  const int64_t tokens = serves_keys ? lesser(problem.q_length, problem.k_length) : problem.q_length;
  return spoil_if_bad(Packing(args.cu_seqlens_q, tokens), Packing(args.cu_seqlens_k, problem.k_length), cuda,
                      results...);
}

}  // namespace surekern::detail::fmha
