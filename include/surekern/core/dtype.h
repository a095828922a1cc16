// Element types: their run-time names, and dispatch from a run-time type to a template.
#pragma once

#include <string>
#include <type_traits>

#include "surekern/core/config.h"

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;

namespace surekern {

/// 16-bit floats for programs without CUDA's headers. They have the bits of `__half` and `__nv_bfloat16`.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
/// e4m3 without infinities, as `__nv_fp8_e4m3`.
struct Float8 {
  uint8_t bits;
};

/// DLPack's type code in the high byte and the width in bits in the low one, so that an error can also name
/// a type that no operation takes.
enum class DType : uint16_t {
  int32 = 0x0020,
  int64 = 0x0040,
  uint64 = 0x0140,
  float16 = 0x0210,
  float32 = 0x0220,
  float64 = 0x0240,
  bfloat16 = 0x0410,
  boolean = 0x0608,
  float8_e4m3fn = 0x0a08,
};

namespace detail {

SUREKERN_HOST_DEVICE constexpr int size_of(DType dtype) { return (int(dtype) & 0xff) / 8; }

inline std::string name_of(DType dtype) {
  const int code = int(dtype) >> 8;
  const std::string bits = std::to_string(int(dtype) & 0xff);
  const char* const kinds[] = {"int", "uint", "float", "opaque", "bfloat", "complex"};
  const char* const float8_kinds[] = {"e3m4",     "e4m3", "e4m3b11fnuz", "e4m3fn",
                                      "e4m3fnuz", "e5m2", "e5m2fnuz",    "e8m0fnu"};
  if (dtype == DType::boolean) return "bool";
  if (code >= 7 && code <= 14) return "float" + bits + "_" + float8_kinds[code - 7];
  return (code <= 5 ? kinds[code] : "float") + bits;
}

template <class T>
SUREKERN_HOST_DEVICE constexpr DType dtype_of() {
  using Plain = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<Plain, Float16> || std::is_same_v<Plain, __half>) {
    return DType::float16;
  } else if constexpr (std::is_same_v<Plain, BFloat16> || std::is_same_v<Plain, __nv_bfloat16>) {
    return DType::bfloat16;
  } else if constexpr (std::is_same_v<Plain, Float8> || std::is_same_v<Plain, __nv_fp8_e4m3>) {
    return DType::float8_e4m3fn;
  } else if constexpr (std::is_same_v<Plain, bool>) {
    return DType::boolean;
  } else {
    static_assert(std::is_arithmetic_v<Plain>, "surekern does not know this element type");
    const int code = std::is_floating_point_v<Plain> ? 2 : std::is_unsigned_v<Plain> ? 1 : 0;
    return DType(code << 8 | int(sizeof(Plain)) * 8);
  }
}

constexpr bool is_float(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32;
}

template <class T>
struct Type {
  using type = T;
};

/// Calls `body(Type<Element>{})` for a float type. With a `Known` type other than void, only that one is
/// instantiated.
template <class Known = void, class Body>
auto dispatch_float(DType dtype, Body&& body) {
  if constexpr (std::is_void_v<Known>) {
    if (dtype == DType::float16) return body(Type<Float16>{});
    if (dtype == DType::bfloat16) return body(Type<BFloat16>{});
    return body(Type<float>{});
  } else if constexpr (dtype_of<Known>() == DType::float16) {
    return body(Type<Float16>{});
  } else if constexpr (dtype_of<Known>() == DType::bfloat16) {
    return body(Type<BFloat16>{});
  } else {
    static_assert(std::is_same_v<Known, float>, "values are float16, bfloat16 or float32");
    return body(Type<float>{});
  }
}

/// Calls `body(Type<T>{})`, or `body(Type<float>{})` if `dtype` is float32: for arrays that may be wider than
/// the input.
template <class T, class Body>
auto dispatch_same_or_float32(DType dtype, Body&& body) {
  return dtype == DType::float32 ? body(Type<float>{}) : body(Type<T>{});
}

template <class Body>
auto dispatch_flag(bool flag, Body&& body) {
  return flag ? body(std::true_type{}) : body(std::false_type{});
}

/// Calls `body` with the first of the sizes that is at least `size`, or else the last, as a constant.
template <int kFirst, int... kRest, class Body>
auto dispatch_size(int64_t size, Body&& body) {
  if constexpr (sizeof...(kRest) > 0) {
    if (size > kFirst) return dispatch_size<kRest...>(size, body);
  }
  return body(std::integral_constant<int, kFirst>{});
}

}  // namespace detail
}  // namespace surekern
