// Vector access to a run of elements with any stride and length.
//
// Short tails and strided elements pass through a buffer into the same vector code as everything else, so
// a result's bits do not depend on its layout.
#pragma once

#include "surekern/cpu/vector.h"

namespace surekern::detail {
inline namespace SUREKERN_ISA {

template <class T>
struct Line {
  T* data;
  int64_t stride;

  /// Lanes from `count` on are 0.
  Floats load(int64_t first, int count) const {
    if (__builtin_expect(stride == 1 && count == kLanes, 1)) return load_vector(data + first);
    return gather(data + first * stride, stride, count);
  }

  void store(int64_t first, int count, Floats values) const {
    if (__builtin_expect(stride == 1 && count == kLanes, 1)) return store_vector(data + first, values);
    scatter(data + first * stride, stride, count, values);
  }

 private:
  [[gnu::noinline]] static Floats gather(const T* from, int64_t step, int count) {
    std::remove_const_t<T> buffer[kLanes] = {};
    for (int lane = 0; lane < count; ++lane) buffer[lane] = from[lane * step];
    return load_vector(buffer);
  }

  [[gnu::noinline]] static void scatter(T* to, int64_t step, int count, Floats values) {
    T buffer[kLanes];
    store_vector(buffer, values);
    for (int lane = 0; lane < count; ++lane) to[lane * step] = buffer[lane];
  }
};

/// Calls `body(first, count)` for each vector of [0, length). Only the last has fewer than `kLanes`.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(int64_t length, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= length; first += kLanes) body(first, kLanes);
  if (first < length) body(first, int(length - first));
}

/// Into L2. The address need not exist.
inline void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

inline Floats first_lanes(Floats values, int count, float others) {
  return count == kLanes ? values : lane_numbers() < count ? values : broadcast(others);
}

/// With their bits as they are. The two may be the same line.
template <class T>
void copy_elements(Line<const T> from, Line<T> to, int64_t length) {
  if (from.stride == 1 && to.stride == 1)
    return void(std::memmove(to.data, from.data, size_t(length) * sizeof(T)));
  int64_t index = 0;
  for (; index + 4 <= length; index += 4) {
    for (int i = 0; i < 4; ++i) to.data[(index + i) * to.stride] = from.data[(index + i) * from.stride];
  }
  for (; index < length; ++index) to.data[index * to.stride] = from.data[index * from.stride];
}

/// Converts `length` elements. `to` has room for whole vectors; the rest of the last becomes 0.
template <class T>
void copy_as_floats(Line<const T> from, int64_t length, float* to) {
  // Strided elements are gathered many at a time: a vector load would wait for the stores just before it.
  constexpr int64_t kGathered = 256;
  T gathered[kGathered];
  const int64_t piece = from.stride == 1 ? length : kGathered;
  for (int64_t start = 0; start < length; start += piece) {
    const int64_t size = lesser(piece, length - start);
    Line<const T> source{from.data + start * from.stride, from.stride};
    if (from.stride != 1) {
      copy_elements(source, Line<T>{gathered, 1}, size);
      source = {gathered, 1};
    }
    for_each_vector(size, [=](int64_t first, int count) {
      store_vector(to + start + first, Line<const T>{source.data, 1}.load(first, count));
    });
  }
}

inline void copy_as_floats(const void* from, DType dtype, int64_t offset, int64_t stride, int64_t length,
                           float* to) {
  dispatch_float(dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    copy_as_floats(Line<const T>{static_cast<const T*>(from) + offset, stride}, length, to);
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
