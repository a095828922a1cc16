// Macros and integer helpers that every layer uses.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define SUREKERN_HOST_DEVICE __host__ __device__ __forceinline__
#define SUREKERN_DEVICE __device__ __forceinline__
// Before a template that is instantiated with host-only types as well as device-only ones.
#define SUREKERN_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define SUREKERN_HOST_DEVICE inline
#define SUREKERN_EITHER_SIDE
#endif

// Before loops in code for both sides: one that is rarely taken, and one over registers.
#ifdef __CUDA_ARCH__
#define SUREKERN_KEEP_ROLLED _Pragma("unroll 1")
#define SUREKERN_UNROLLED _Pragma("unroll")
#else
#define SUREKERN_KEEP_ROLLED
#define SUREKERN_UNROLLED
#endif

namespace surekern::detail {

template <class Int>
SUREKERN_HOST_DEVICE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
SUREKERN_HOST_DEVICE constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min and std::max are not callable from device code.
template <class Number>
SUREKERN_HOST_DEVICE constexpr Number lesser(Number a, Number b) {
  return b < a ? b : a;
}

template <class Number>
SUREKERN_HOST_DEVICE constexpr Number greater(Number a, Number b) {
  return a < b ? b : a;
}

/// The number of bits that hold every value below `count`.
SUREKERN_HOST_DEVICE constexpr int bits_for(int64_t count) {
  int bits = 0;
  while ((int64_t{1} << bits) < count) ++bits;
  return bits;
}

struct Division {
  int64_t quotient;
  int64_t remainder;
};

/// For non-negative operands. 64-bit division is several times slower, and rarely needed.
SUREKERN_HOST_DEVICE Division divide(int64_t value, int64_t divisor) {
  const int64_t quotient =
      (value | divisor) >> 32 ? value / divisor : int64_t{uint32_t(value) / uint32_t(divisor)};
  return {quotient, value - quotient * divisor};
}

/// Never fused into an addition. nvcc would fuse it in some kernels and not in others.
SUREKERN_HOST_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

template <class To, class From>
SUREKERN_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kNaN = __builtin_nanf("");
inline constexpr float kLog2E = 1.44269504088896341f;
inline constexpr float kLn2 = 0.693147180559945309f;

}  // namespace surekern::detail
