// Vectors of floats as wide as the instruction set that this unit is compiled for.
//
// Everything that depends on the instruction set is in an inline namespace named for it, so that units
// built with different flags do not lend each other their code.
#pragma once

#include <cstring>
#include <initializer_list>

#include "surekern/core/convert.h"

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define SUREKERN_ISA avx512
#define SUREKERN_VECTOR_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define SUREKERN_ISA avx2
#define SUREKERN_VECTOR_BYTES 32
// nvcc parses arm_neon.h only with some releases of the host's compiler, so its units do without.
#elif defined(__aarch64__) && defined(__ARM_NEON) && !defined(__CUDACC__)
#define SUREKERN_ISA neon
#define SUREKERN_VECTOR_BYTES 16
#define SUREKERN_NEON
#include <arm_neon.h>
#else
#define SUREKERN_ISA baseline
#define SUREKERN_VECTOR_BYTES 16
#endif

#if SUREKERN_VECTOR_BYTES > 16
// GCC 12 warns about the placeholder operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace surekern::detail {
inline namespace SUREKERN_ISA {

inline constexpr int kLanes = SUREKERN_VECTOR_BYTES / 4;
#if SUREKERN_VECTOR_BYTES == 64 || defined(SUREKERN_NEON)
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorRegisters = 16;
#endif
typedef float Floats __attribute__((vector_size(SUREKERN_VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(SUREKERN_VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(SUREKERN_VECTOR_BYTES)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

inline Floats broadcast(float value) { return value - Floats{}; }

inline Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

/// `a * b + c`, fused wherever the instruction set can, so that no path rounds differently from another.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if SUREKERN_VECTOR_BYTES == 64
  return _mm512_fmadd_ps(a, b, c);
#elif SUREKERN_VECTOR_BYTES == 32
  return _mm256_fmadd_ps(a, b, c);
#elif defined(SUREKERN_NEON)
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#elif defined(__FP_FAST_FMAF)
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

/// Both give `b` if either operand is NaN.
inline Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
inline Floats minimum(Floats a, Floats b) { return a < b ? a : b; }

inline Ints truncate(Floats values) {
#if SUREKERN_VECTOR_BYTES == 64
  return Ints(_mm512_cvttps_epi32(values));
#elif SUREKERN_VECTOR_BYTES == 32
  return Ints(_mm256_cvttps_epi32(values));
#elif defined(SUREKERN_NEON)
  return Ints(vcvtq_s32_f32(float32x4_t(values)));
#else
  return Ints{int32_t(values[0]), int32_t(values[1]), int32_t(values[2]), int32_t(values[3])};
#endif
}

inline bool any(Ints mask) {
#if SUREKERN_VECTOR_BYTES == 64
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0;
#elif SUREKERN_VECTOR_BYTES == 32
  return !_mm256_testz_si256(__m256i(mask), __m256i(mask));
#elif defined(SUREKERN_NEON)
  return vmaxvq_u32(uint32x4_t(mask)) != 0;
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

template <class Vector>
auto sum_lanes(Vector values) {
  std::decay_t<decltype(values[0])> lanes[kLanes];
  std::memcpy(lanes, &values, sizeof values);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

/// Adding this rounds a float under 2^22 to an integer, which the sum's low bits then hold.
inline constexpr float kRoundingShift = 0x1.8p23f;

/// 2^x within 3e-7 (relative). Exact for integers; 0 below -126.5; NaN for NaN.
inline Floats power_of_two(Floats x) {
  x = minimum(broadcast(128), maximum(broadcast(-127), x));
  const Floats shifted = x + kRoundingShift;
  const Floats fraction = x - (shifted - kRoundingShift);
  // Taylor's series, ln(2)^n / n!, from n = 6 down.
  Floats series = broadcast(1.5403530e-4f);
  for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.0f}) {
    series = multiply_add(series, fraction, broadcast(term));
  }
  return series * Floats((Words(shifted) + 127) << 23);
}

/// x * sigmoid(x). 0 below -88.
inline Floats silu(Floats x) { return x / (1.0f + power_of_two(x * -kLog2E)); }

inline Floats sigmoid(Floats x) { return 1.0f / (1.0f + power_of_two(x * -kLog2E)); }

inline Floats silu_slope(Floats x) {
  const Floats share = sigmoid(x);
  return multiply_add(x * share, 1.0f - share, share);
}

/// Within 1e-6 (relative).
inline Floats hyperbolic_tangent(Floats x) {
  // Near 0 the exponential form cancels, and Taylor's series takes over.
  const Floats square = x * x;
  Floats series = broadcast(21844.0f / 6081075);
  for (float term : {-1382.0f / 155925, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = multiply_add(series, square, broadcast(term));
  }
  return square < 0.25f ? series * x : 1 - 2 / (power_of_two(x * (2 * kLog2E)) + 1);
}

inline Ints load_bytes(const void* from) {
#ifdef SUREKERN_NEON
  uint32_t packed;
  std::memcpy(&packed, from, sizeof packed);
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(packed)))));
#else
  Bytes bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Ints);
#endif
}

/// The low byte of each lane.
inline void store_bytes(void* to, Words words) {
#ifdef SUREKERN_NEON
  const uint16x4_t halves = vmovn_u32(uint32x4_t(words));
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(halves, halves));
#else
  const Bytes bytes = __builtin_convertvector(words, Bytes);
#endif
  std::memcpy(to, &bytes, kLanes);
}

template <class T>
Floats load_vector(const T* from) {
  Floats values{};
  if constexpr (std::is_same_v<T, float>) {
    std::memcpy(&values, from, sizeof values);
  } else if constexpr (std::is_same_v<T, Float8>) {
    const Ints bits = load_bytes(from), magnitude = bits & 0x7f;
    values = magnitude < 8 ? __builtin_convertvector(magnitude, Floats) * 0x1p-9f
                           : Floats((magnitude << 20) + (120 << 23));
    values = magnitude == 0x7f ? broadcast(kNaN) : Floats(Words(values) | Words(bits) >> 7 << 31);
  } else {
#if SUREKERN_VECTOR_BYTES == 64
    const __m256i packed = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    if constexpr (std::is_same_v<T, Float16>) return _mm512_cvtph_ps(packed);
    values = Floats(Words(_mm512_cvtepu16_epi32(packed)) << 16);
#elif SUREKERN_VECTOR_BYTES == 32
    const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    if constexpr (std::is_same_v<T, Float16>) return _mm256_cvtph_ps(packed);
    values = Floats(Words(_mm256_cvtepu16_epi32(packed)) << 16);
#elif defined(SUREKERN_NEON)
    uint16x4_t packed;
    std::memcpy(&packed, from, sizeof packed);
    if constexpr (std::is_same_v<T, Float16>) return Floats(vcvt_f32_f16(vreinterpret_f16_u16(packed)));
    values = Floats(vshll_n_u16(packed, 16));
#else
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = to_float(from[lane]);
#endif
  }
  return values;
}

/// The bits of the nearest bfloat16, in the low half of each lane.
inline Words bfloat16_bits(Floats values) {
  const Words bits = Words(values);
  return values == values ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fff;
}

/// As `from_float<Float8>`, in the low byte of each lane.
inline Words float8_bits(Floats values) {
  const Floats magnitude = minimum(Floats(Words(values) & 0x7fffffff), broadcast(448));
  const Words bits = Words(magnitude), normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const Words rounded = magnitude < 0x1p-6f ? Words(magnitude + 0x1p14f) : normal;
  return values == values ? rounded | Words(values) >> 31 << 7 : Words{} + 0x7f;
}

template <class T>
void store_vector(T* to, Floats values) {
  if constexpr (std::is_same_v<T, float>) {
    std::memcpy(to, &values, sizeof values);
  } else if constexpr (std::is_same_v<T, Float8>) {
    store_bytes(to, float8_bits(values));
  } else {
#if SUREKERN_VECTOR_BYTES == 64
    const __m256i packed = std::is_same_v<T, Float16> ? _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)
                                                      : _mm512_cvtepi32_epi16(__m512i(bfloat16_bits(values)));
    std::memcpy(to, &packed, sizeof packed);
#elif SUREKERN_VECTOR_BYTES == 32
    const __m256i bits = __m256i(bfloat16_bits(values));
    const __m128i packed = std::is_same_v<T, Float16> ? _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)
                                                      : _mm_packus_epi32(_mm256_castsi256_si128(bits),
                                                                         _mm256_extracti128_si256(bits, 1));
    std::memcpy(to, &packed, sizeof packed);
#elif defined(SUREKERN_NEON)
    const uint16x4_t packed = std::is_same_v<T, Float16>
                                  ? vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(values)))
                                  : vmovn_u32(uint32x4_t(bfloat16_bits(values)));
    std::memcpy(to, &packed, sizeof packed);
#else
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = from_float<T>(values[lane]);
#endif
  }
}

template <class T>
Floats rounded_to(Floats values) {
  if constexpr (std::is_same_v<T, BFloat16>) return Floats(bfloat16_bits(values) << 16);
  T elements[kLanes];
  store_vector(elements, values);
  return load_vector(elements);
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
