// Loads and stores of any float type, stride and alignment, chosen at run time.
//
// A load keeps the bits as they lie in memory, because converting them would wait for them.
#pragma once

#include "surekern/cuda/pack.cuh"

namespace surekern::detail {

struct Unconverted {
  uint32_t bits = 0;

  static SUREKERN_DEVICE Unconverted load(const void* data, DType dtype, int64_t index) {
    if (dtype == DType::float32) return {static_cast<const uint32_t*>(data)[index]};
    return {static_cast<const uint16_t*>(data)[index]};
  }

  SUREKERN_DEVICE float value(DType dtype) const {
    if (dtype == DType::float16) return to_float(Float16{uint16_t(bits)});
    return __uint_as_float(dtype == DType::bfloat16 ? bits << 16 : bits);
  }
};

/// Up to four elements of an array, which take one access if they are whole, adjacent and aligned.
struct QuadPlace {
  void* data;
  DType dtype;
  int64_t offset, stride;
  /// May be outside 0 to 4.
  int count;

  SUREKERN_DEVICE char* address() const { return static_cast<char*>(data) + offset * size_of(dtype); }
  SUREKERN_DEVICE bool is_one_access() const {
    return count >= 4 && stride == 1 &&
           (reinterpret_cast<uintptr_t>(address()) & (4 * size_of(dtype) - 1)) == 0;
  }
};

struct Quad {
  uint4 words;

  template <class T>
  static SUREKERN_DEVICE Quad load_whole(const T* from) {
    Quad quad{};
    const auto pack = Pack<T, 4>::load(from);
    __builtin_memcpy(&quad, &pack, sizeof pack);
    return quad;
  }

  template <class T>
  static SUREKERN_DEVICE void store_whole(T* to, float4 values) {
    const float each[] = {values.x, values.y, values.z, values.w};
    Pack<T, 4>::of([&](int i) { return each[i]; }).store(to);
  }

  /// Those past the count are 0.
  static SUREKERN_DEVICE Quad load(const QuadPlace& from) {
    if (from.is_one_access()) {
      const void* const address = from.address();
      return from.dtype == DType::float32 ? load_whole(static_cast<const float*>(address))
                                          : load_whole(static_cast<const BFloat16*>(address));
    }
    uint4 words{};
#pragma unroll 1
    for (int i = lesser(from.count, 4) - 1; i >= 0; --i)
      words = {Unconverted::load(from.data, from.dtype, from.offset + i * from.stride).bits, words.x, words.y,
               words.z};
    if (from.dtype == DType::float32) return {words};
    return {{words.x | words.y << 16, words.z | words.w << 16, 0, 0}};
  }

  static SUREKERN_DEVICE void store(const QuadPlace& to, float4 values) {
    if (!to.is_one_access()) {
#pragma unroll 1
      for (int i = 0; i < lesser(to.count, 4); ++i) {
        store_float(to.data, to.dtype, to.offset + i * to.stride, values.x);
        values = {values.y, values.z, values.w, 0};
      }
    } else if (to.dtype == DType::float32) {
      store_whole(reinterpret_cast<float*>(to.address()), values);
    } else if (to.dtype == DType::bfloat16) {
      store_whole(reinterpret_cast<BFloat16*>(to.address()), values);
    } else {
      store_whole(reinterpret_cast<Float16*>(to.address()), values);
    }
  }
};

/// Calls `body(T{})` for a float type.
template <class Body>
SUREKERN_DEVICE void dispatch_on_device(DType dtype, Body body) {
  dtype == DType::bfloat16 ? body(BFloat16{}) : dtype == DType::float16 ? body(Float16{}) : body(float{});
}

SUREKERN_DEVICE void load_quad(const QuadPlace& from, float (&values)[4]) {
  const uint4 words = Quad::load(from).words;
  dispatch_on_device(from.dtype, [&](auto element) {
    const Pack<decltype(element), kChunk<decltype(element)>> pack{{words.x, words.y, words.z, words.w}};
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = pack[i];
  });
}

}  // namespace surekern::detail
