// The dynamic shared memory of the norms' backward kernels: a table with slots of 16 bytes for each thread.
//
// A thread's first slots have a float for each of its columns: its weights, and at the end its sums. The rest
// hold its columns of the next row, if that is staged.
#pragma once

#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/shared.cuh"
#include "surekern/norm/backward/tuning.h"

namespace surekern::detail::norm {

SUREKERN_DEVICE float4& table_slot(int slot, int thread = threadIdx.y * blockDim.x + threadIdx.x) {
  extern __shared__ float4 table[];
  return table[slot * (blockDim.x * blockDim.y) + thread];
}

template <int kColumns>
SUREKERN_DEVICE void put_in_table(const float (&values)[kColumns]) {
#pragma unroll
  for (int i = 0; i < kColumns; i += 4)
    table_slot(i / 4) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
}

/// A chunk of a staged input. Only its own thread touches it, so it needs no barrier.
template <class T, int kColumns>
SUREKERN_DEVICE T* staged_chunk(int array, int chunk) {
  // The second input is last, because it may be absent.
  const int position = array == NormGradientProblem::kInput     ? 0
                       : array == NormGradientProblem::kGradOut ? 1
                                                                : 2;
  return reinterpret_cast<T*>(&table_slot(kColumns / 4 + position * (kColumns / kChunk<T>)+chunk));
}

}  // namespace surekern::detail::norm
