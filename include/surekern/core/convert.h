// Conversions of single elements, rounding to nearest even, and loads of elements with a run-time type.
#pragma once

#include "surekern/core/dtype.h"

namespace surekern {

SUREKERN_HOST_DEVICE float to_float(float value) { return value; }

SUREKERN_HOST_DEVICE float to_float(BFloat16 value) {
  return detail::bit_cast<float>(uint32_t{value.bits} << 16);
}

SUREKERN_HOST_DEVICE float to_float(Float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const uint32_t sign = uint32_t(value.bits & 0x8000) << 16;
  const uint32_t magnitude = value.bits & 0x7fff;
  const uint32_t subnormal = detail::bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  return detail::bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
#endif
}

SUREKERN_HOST_DEVICE float to_float(Float8 value) {
  // A float16 with the same fields is 2^8 times smaller, subnormals included.
  const int magnitude = value.bits & 0x7f;
  return to_float(Float16{uint16_t(magnitude == 0x7f ? 0x7e00 : (value.bits & 0x80) << 8 | magnitude << 7)}) *
         256;
}

template <class T>
SUREKERN_HOST_DEVICE T from_float(float value);

template <>
SUREKERN_HOST_DEVICE float from_float<float>(float value) {
  return value;
}

template <>
SUREKERN_HOST_DEVICE BFloat16 from_float<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t bits = detail::bit_cast<uint32_t>(value);
  return {uint16_t(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
SUREKERN_HOST_DEVICE Float16 from_float<Float16>(float value) {
#ifdef __CUDA_ARCH__
  Float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  using detail::bit_cast;
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t magnitude = bit_cast<uint32_t>(value) & 0x7fffffff;
  if (magnitude >= 0x47800000) return {uint16_t(sign | (value != value ? 0x7e00 : 0x7c00))};
  // A float near 0.5 has the spacing of float16's subnormals, so this addition rounds to one.
  if (magnitude < 0x38800000) {
    return {uint16_t(sign | (bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000))};
  }
  return {uint16_t(sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13)};
#endif
}

/// Saturates at 448.
template <>
SUREKERN_HOST_DEVICE Float8 from_float<Float8>(float value) {
  using detail::bit_cast;
  if (value != value) return {0x7f};
  const uint32_t sign = bit_cast<uint32_t>(value) >> 24 & 0x80;
  const uint32_t magnitude = detail::lesser(bit_cast<uint32_t>(value) & 0x7fffffff, 0x43e00000u);
  // A float near 2^14 has the spacing of float8's subnormals, so this addition rounds to one.
  if (magnitude < 0x3c800000)
    return {uint8_t(sign | bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0x1p14f))};
  return {uint8_t(sign | (magnitude - (120u << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20)};
}

namespace detail {

SUREKERN_HOST_DEVICE float load_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::bfloat16) return to_float(static_cast<const BFloat16*>(data)[index]);
  if (dtype == DType::float16) return to_float(static_cast<const Float16*>(data)[index]);
#ifndef __CUDA_ARCH__
  if (dtype == DType::float64) return float(static_cast<const double*>(data)[index]);
#endif
  return static_cast<const float*>(data)[index];
}

SUREKERN_HOST_DEVICE void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::bfloat16) {
    static_cast<BFloat16*>(data)[index] = from_float<BFloat16>(value);
  } else if (dtype == DType::float16) {
    static_cast<Float16*>(data)[index] = from_float<Float16>(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

SUREKERN_HOST_DEVICE int64_t load_integer(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::int32) return static_cast<const int32_t*>(data)[index];
  return static_cast<const int64_t*>(data)[index];
}

SUREKERN_HOST_DEVICE void store_integer(void* data, DType dtype, int64_t index, int32_t value) {
  if (dtype == DType::int32) {
    static_cast<int32_t*>(data)[index] = value;
  } else {
    static_cast<int64_t*>(data)[index] = value;
  }
}

/// From booleans or integers.
SUREKERN_HOST_DEVICE bool load_flag(const void* data, DType dtype, int64_t index) {
  return dtype == DType::boolean ? static_cast<const uint8_t*>(data)[index]
                                 : load_integer(data, dtype, index);
}

}  // namespace detail
}  // namespace surekern
