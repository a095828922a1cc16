// What a GPU does about bad offsets of packed sequences, which the host cannot see.
//
// One bad offset leaves in doubt which rows, slots and pages belong to any sequence. So every result becomes
// NaN, and no state or cache changes.
#pragma once

#include "surekern/core/packing.h"
#include "surekern/cuda/launch.cuh"

namespace surekern::detail {

/// Each block of a kernel that asks `has_bad_offsets` reads all the offsets, so it has no more blocks than
/// this.
inline constexpr int64_t kMostCheckingBlocks = 1024;

/// By a whole block.
SUREKERN_DEVICE bool has_bad_offsets(const Packing& packing) {
  if (!packing) return false;
  bool is_bad = false;
#pragma unroll 4
  for (int64_t number = threadIdx.x; number <= packing.sequences; number += blockDim.x) {
    const int64_t offset = packing.offsets.integer(number),
                  next = packing.offsets.integer(lesser(number + 1, packing.sequences));
    is_bad |= (number == 0 && offset != 0) || next < offset || next > packing.tokens;
  }
  return __syncthreads_or(is_bad);
}

/// By a whole grid.
template <int kRank>
SUREKERN_DEVICE void fill_with_nan(const Strided<kRank>& array, const int64_t (&shape)[kRank]) {
  if (!array) return;
#pragma unroll 1
  for (int64_t flat = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;;
       flat += int64_t{gridDim.x} * blockDim.x) {
    int64_t offset = 0, rest = flat;
#pragma unroll
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const Division place = divide(rest, shape[axis]);
      offset += place.remainder * array.strides[axis];
      rest = place.quotient;
    }
    if (rest != 0) return;
    store_float(array.data, array.dtype, offset, kNaN);
  }
}

/// A result of up to four axes.
struct Spoilable {
  Strided<4> array;
  int64_t shape[4] = {1, 1, 1, 1};

  explicit Spoilable(const Array& result) : array(result) {
    for (int axis = 0; axis < result.rank(); ++axis) shape[4 - result.rank() + axis] = result.shape[axis];
  }
};

template <int kResults>
struct SpoilParams {
  Packing packings[2];
  Spoilable results[kResults];
};

inline constexpr int kSpoilThreads = 256, kSpoilBlocks = 8;

template <int kResults>
__global__ void __launch_bounds__(kSpoilThreads)
    spoil_kernel(const __grid_constant__ SpoilParams<kResults> params) {
  wait_for_earlier_kernels();
  if (!has_bad_offsets(params.packings[0]) && !has_bad_offsets(params.packings[1])) return;
#pragma unroll 1
  for (const Spoilable& result : params.results) fill_with_nan(result.array, result.shape);
}

/// After the kernels that wrote `results`, which stay in bounds whatever the offsets are.
template <class... Results>
Status spoil_if_bad(const Packing& first, const Packing& second, Cuda cuda, const Results&... results) {
  if (!first) return {};
  constexpr int kResults = sizeof...(Results);
  return launch<spoil_kernel<kResults>>({kSpoilBlocks, kSpoilThreads}, cuda,
                                        SpoilParams<kResults>{{first, second}, {Spoilable(results)...}});
}

}  // namespace surekern::detail
