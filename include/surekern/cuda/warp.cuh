// Reductions and scans over a warp, in a fixed order. All 32 lanes must call them together.
#pragma once

#include <cuda_runtime.h>

#include "surekern/core/config.h"
#include "surekern/core/interval.h"

namespace surekern::detail {

inline constexpr unsigned kWholeWarp = 0xffffffff;

/// The first lane's value. Through a shuffle, the compiler knows that the warp agrees on it.
SUREKERN_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }
SUREKERN_DEVICE Interval<int> uniform(Interval<int> both) { return {uniform(both.begin), uniform(both.end)}; }

template <class T>
SUREKERN_DEVICE T* from_lane(T* own, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own), lane));
}

/// Over each aligned group of `lanes`, a power of two. Every lane of a group gets the same bits.
template <class Value, class Combine>
SUREKERN_DEVICE Value warp_reduce(Value value, int lanes, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

template <class Value>
SUREKERN_DEVICE Value warp_sum(Value value, int lanes = 32) {
  return warp_reduce(value, lanes, [](Value a, Value b) { return a + b; });
}

/// Two sums over this lane and the one `distance` away, in one shuffle. The lower lane gets the first.
SUREKERN_DEVICE float sum_one_each(float first, float second, int distance) {
  const bool keeps_second = threadIdx.x & distance;
  return (keeps_second ? second : first) +
         __shfl_xor_sync(kWholeWarp, keeps_second ? first : second, distance);
}

/// The same for four sums, over four lanes that are `distance` apart.
SUREKERN_DEVICE float sum_one_each(const float (&terms)[4], int distance) {
  const float low = sum_one_each(terms[0], terms[1], distance),
              high = sum_one_each(terms[2], terms[3], distance);
  return sum_one_each(low, high, 2 * distance);
}

/// Ignores NaN.
SUREKERN_DEVICE float warp_max(float value, int lanes = 32) {
  return warp_reduce(value, lanes, [](float a, float b) { return fmaxf(a, b); });
}

/// The sum over this lane and those before it.
template <class Value>
SUREKERN_DEVICE Value warp_inclusive_sum(Value value, int lane) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Value earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane >= distance) value += earlier;
  }
  return value;
}

/// A named barrier for `kThreads` threads, and whether it holds for any of them.
template <int kBarrier, int kThreads>
SUREKERN_DEVICE bool any_at(bool holds) {
  int result;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\nbar.red.or.pred p, %2, %3, p;\nselp.b32 %0, 1, 0, p;\n}"
      : "=r"(result)
      : "r"(int(holds)), "n"(kBarrier), "n"(kThreads)
      : "memory");
  return result;
}

}  // namespace surekern::detail
