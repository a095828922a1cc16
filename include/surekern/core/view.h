// Views: how callers describe arrays that they own.
#pragma once

#include "surekern/core/convert.h"

namespace surekern {

inline constexpr int kMaxRank = 8;

/// A shape, or strides in elements: `{rows, width}`.
class Dims {
 public:
  Dims() = default;

  template <class... Ints, class = std::enable_if_t<(std::is_integral_v<Ints> && ...)>>
  Dims(Ints... values) : rank_(sizeof...(Ints)), values_{int64_t(values)...} {
    static_assert(sizeof...(Ints) <= kMaxRank, "an array has at most kMaxRank axes");
  }

  /// Adds a last axis. Returns false, and changes nothing, if there are `kMaxRank` already.
  bool push_back(int64_t value) {
    if (rank_ == kMaxRank) return false;
    values_[rank_++] = value;
    return true;
  }

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }
  int64_t back() const { return values_[rank_ - 1]; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + rank_; }

  friend bool operator==(const Dims& a, const Dims& b) {
    if (a.rank_ != b.rank_) return false;
    for (int axis = 0; axis < a.rank_; ++axis) {
      if (a[axis] != b[axis]) return false;
    }
    return true;
  }
  friend bool operator!=(const Dims& a, const Dims& b) { return !(a == b); }

 private:
  int rank_ = 0;
  int64_t values_[kMaxRank] = {};
};

namespace detail {

/// Unsigned, so that sizes which `check_layout` goes on to refuse cannot overflow first.
inline int64_t count_of(const Dims& shape) {
  uint64_t count = 1;
  for (int64_t size : shape) count *= uint64_t(size);
  return int64_t(count);
}

inline Dims without_last(const Dims& dims) {
  Dims leading;
  for (int axis = 0; axis + 1 < dims.rank(); ++axis) leading.push_back(dims[axis]);
  return leading;
}

/// `dims` has fewer than `kMaxRank`.
inline Dims with_last(Dims dims, int64_t last) {
  dims.push_back(last);
  return dims;
}

inline Dims row_major_strides(const Dims& shape, int64_t innermost = 1) {
  Dims strides = shape;
  uint64_t stride = uint64_t(innermost);
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = int64_t(stride);
    stride *= uint64_t(shape[axis]);
  }
  return strides;
}

/// The stride of an axis without a second element means nothing, and may be large enough to overflow.
inline int64_t usable_stride(int64_t size, int64_t stride) {
  constexpr int64_t kLargest = int64_t(1) << 40;
  return size <= 1 && (stride > kLargest || stride < -kLargest) ? 0 : stride;
}

/// A view without its static element type. False if the argument was left out.
struct Array {
  void* data = nullptr;
  DType dtype = DType::float32;
  bool given = false;
  Dims shape;
  Dims strides;

  explicit operator bool() const { return given; }
  int rank() const { return shape.rank(); }
  bool empty() const { return count_of(shape) == 0; }
};

}  // namespace detail

/// A pointer, a shape and optional strides (in elements; row-major by default): `{x, {rows, width}}`.
/// `View<const void>` and `View<void>` take a pointer to any supported type and remember which.
template <class T>
struct View : detail::Array {
  View() = default;

  template <class U, class = std::enable_if_t<std::is_convertible_v<U*, T*>>>
  View(U* pointer, const Dims& sizes, const Dims& steps = {}) {
    assign(pointer, detail::dtype_of<U>(), sizes, steps);
  }

  /// For memory whose type is known only at run time.
  template <class U = T, class = std::enable_if_t<std::is_void_v<U>>>
  View(T* pointer, DType type, const Dims& sizes, const Dims& steps = {}) {
    assign(pointer, type, sizes, steps);
  }

  /// An output may also serve as an input.
  template <class U, class = std::enable_if_t<std::is_convertible_v<U*, T*>>>
  View(const View<U>& other) : Array(other) {}

 private:
  void assign(const void* pointer, DType type, const Dims& sizes, const Dims& steps) {
    data = const_cast<void*>(pointer);
    dtype = type;
    given = true;
    shape = sizes;
    strides = steps.rank() == 0 ? detail::row_major_strides(sizes) : steps;
    for (int axis = 0; axis < shape.rank(); ++axis)
      strides[axis] = detail::usable_stride(shape[axis], strides[axis]);
  }
};

using AnyInput = View<const void>;
using AnyOutput = View<void>;

/// One number for every row, `0.9f`, or an array with one a row, `{top_p, {rows}}`.
template <class Number>
struct PerRow {
  PerRow() = default;
  PerRow(Number value) : number(value), given(true) {}
  PerRow(const AnyInput& values) : array(values), given(bool(values)) {}
  template <class U>
  PerRow(const U* pointer, const Dims& sizes, const Dims& steps = {})
      : PerRow(AnyInput(pointer, sizes, steps)) {}

  Number number{};
  AnyInput array;
  bool given = false;
};

}  // namespace surekern
