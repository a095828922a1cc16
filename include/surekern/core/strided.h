// The compact forms in which kernels receive checked arrays.
#pragma once

#include <initializer_list>

#include "surekern/core/view.h"

namespace surekern::detail {

/// An array without its shape. Null if it was left out. An axis of size 1 has stride 0, which broadcasts it
/// and keeps a meaningless stride from spoiling alignment.
template <int kRank>
struct Strided {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t strides[kRank] = {};

  Strided() = default;

  /// Takes the last `kRank` axes; missing leading axes broadcast.
  explicit Strided(const Array& array) : data(array.empty() ? nullptr : array.data), dtype(array.dtype) {
    for (int axis = kRank - 1, from = array.rank() - 1; axis >= 0 && from >= 0; --axis, --from) {
      strides[axis] = array.shape[from] == 1 ? 0 : array.strides[from];
    }
  }

  SUREKERN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  /// Indices for the first axes; the others are 0.
  template <class... Ints>
  SUREKERN_HOST_DEVICE int64_t offset(Ints... indices) const {
    static_assert(sizeof...(Ints) <= kRank);
    [[maybe_unused]] int axis = 0;
    int64_t sum = 0;
    ((sum += int64_t(indices) * strides[axis++]), ...);
    return sum;
  }

  template <class T, class... Ints>
  SUREKERN_HOST_DEVICE T* at(Ints... indices) const {
    return static_cast<T*>(data) + offset(indices...);
  }

  template <class... Ints>
  SUREKERN_HOST_DEVICE float real(Ints... indices) const {
    return load_float(data, dtype, offset(indices...));
  }

  template <class... Ints>
  SUREKERN_HOST_DEVICE void set_real(float value, Ints... indices) const {
    store_float(data, dtype, offset(indices...), value);
  }

  template <class... Ints>
  SUREKERN_HOST_DEVICE int64_t integer(Ints... indices) const {
    return load_integer(data, dtype, offset(indices...));
  }

  template <class... Ints>
  SUREKERN_HOST_DEVICE void set_integer(int32_t value, Ints... indices) const {
    store_integer(data, dtype, offset(indices...), value);
  }

  SUREKERN_HOST_DEVICE bool flag(int64_t index) const { return load_flag(data, dtype, offset(index)); }

  /// Whether `axis` is contiguous, and every run along it starts on a multiple of `bytes`, a power of two.
  bool has_aligned_runs(int axis, int bytes) const {
    uint64_t bits = reinterpret_cast<uintptr_t>(data);
    for (int other = 0; other < kRank; ++other) {
      if (other != axis) bits |= uint64_t(strides[other] * size_of(dtype));
    }
    return strides[axis] == 1 && (bits & (bytes - 1)) == 0;
  }
};

/// The leading axes that `kArrays` arrays share, merged where all their strides allow, so that a flat row
/// number finds its row in each array. Most calls end with one axis, which needs no division.
template <int kArrays>
struct Rows {
  struct Offsets {
    int64_t of[kArrays];
  };

  int64_t count = 0;
  int rank = 1;
  // Innermost axis first.
  int64_t sizes[kMaxRank - 1] = {1};
  int64_t strides[kMaxRank - 1][kArrays] = {};

  Rows() = default;

  /// An array that was left out has no strides, which read as 0.
  Rows(const Dims& shape, const Dims* const (&all_strides)[kArrays]) : count(count_of(shape)), rank(0) {
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      bool merges = rank > 0;
      for (int array = 0; merges && array < kArrays; ++array) {
        merges = (*all_strides[array])[axis] == strides[rank - 1][array] * sizes[rank - 1];
      }
      if (merges) {
        sizes[rank - 1] *= shape[axis];
        continue;
      }
      for (int array = 0; array < kArrays; ++array) strides[rank][array] = (*all_strides[array])[axis];
      sizes[rank++] = shape[axis];
    }
    rank = greater(rank, 1);
  }

  SUREKERN_HOST_DEVICE Offsets locate(int64_t row) const {
    Offsets offsets{};
    if (rank == 1) {
      for (int array = 0; array < kArrays; ++array) offsets.of[array] = row * strides[0][array];
      return offsets;
    }
    int axis = 0;
    SUREKERN_KEEP_ROLLED
    for (; axis + 1 < rank; ++axis) {
      const Division split = divide(row, sizes[axis]);
      for (int array = 0; array < kArrays; ++array) {
        offsets.of[array] += split.remainder * strides[axis][array];
      }
      row = split.quotient;
    }
    for (int array = 0; array < kArrays; ++array) offsets.of[array] += row * strides[axis][array];
    return offsets;
  }

  /// The same for one array, in few registers.
  SUREKERN_HOST_DEVICE int64_t locate(int64_t row, int array) const {
    int64_t offset = 0;
    SUREKERN_KEEP_ROLLED
    for (int axis = 0; axis + 1 < rank; ++axis) {
      const Division split = divide(row, sizes[axis]);
      offset += split.remainder * strides[axis][array];
      row = split.quotient;
    }
    return offset + row * strides[rank - 1][array];
  }

  /// Whether every row of one array starts a multiple of `elements`, a power of two, from the first.
  bool steps_by(int array, int elements) const {
    for (int axis = 0; axis < rank; ++axis) {
      if ((strides[axis][array] & (elements - 1)) != 0) return false;
    }
    return true;
  }

  /// Whether they are also contiguous, and can be cut into aligned pieces of that many. `line` is the first.
  bool has_aligned_pieces(int array, const Strided<1>& line, int elements) const {
    return line.has_aligned_runs(0, elements * size_of(line.dtype)) && steps_by(array, elements);
  }
};

}  // namespace surekern::detail
