// Vectors whose lanes each follow a line of their own through an array, however those lie in memory.
#pragma once

#include <utility>

#include "surekern/cpu/line.h"

namespace surekern::detail {
inline namespace SUREKERN_ISA {

/// Of each run of 2 * kBlock lanes, the lower or the upper half of `a`, and then that of `b`.
template <int kBlock, bool kUpper, int... kLane>
Floats paired_blocks(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return Floats{((kLane & kBlock) ? b : a)[(kLane & ~kBlock) + (kUpper ? kBlock : 0)]...};
}

template <int kBlock = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Floats (&rows)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kEach;
  for (int pair = 0; pair < kLanes / 2; ++pair) {
    const int row = pair / kBlock * 2 * kBlock + pair % kBlock;
    const Floats a = rows[row], b = rows[row + kBlock];
    rows[row] = paired_blocks<kBlock, false>(a, b, kEach);
    rows[row + kBlock] = paired_blocks<kBlock, true>(a, b, kEach);
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
}

/// Lane r of the result is the sum of row r. The rows are spent.
template <int kBlock = kLanes / 2>
[[gnu::always_inline]] inline Floats sum_rows(Floats (&rows)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kEach;
  for (int row = 0; row < kBlock; ++row) {
    const Floats a = rows[row], b = rows[row + kBlock];
    rows[row] = paired_blocks<kBlock, false>(a, b, kEach) + paired_blocks<kBlock, true>(a, b, kEach);
  }
  if constexpr (kBlock > 1) sum_rows<kBlock / 2>(rows);
  return rows[0];
}

class Lanes {
 public:
  Lanes() = default;

  /// Lane l < `count` starts `offset(l)` elements into the array, and goes on by `stride`.
  template <class Offset>
  Lanes(void* data, DType dtype, int64_t stride, int count, Offset offset)
      : data_(data), dtype_(dtype), stride_(stride), count_(data ? count : 0) {
    for (int lane = 0; lane < count_; ++lane) {
      offsets_[lane] = offset(lane);
      are_adjacent_ &= offsets_[lane] == offsets_[0] + lane;
      are_same_ &= offsets_[lane] == offsets_[0];
    }
  }

  /// Step `first + i` goes to `to[i * pitch]`. An absent array gives zeros; unused lanes get zeros or copies.
  void load(int64_t first, int steps, Floats* to, int pitch) const {
    dispatch_float(dtype_,
                   [&](auto type) { load_as<const typename decltype(type)::type>(first, steps, to, pitch); });
  }

  void store(int64_t first, int steps, const Floats* from, int pitch) const {
    dispatch_float(dtype_,
                   [&](auto type) { store_as<typename decltype(type)::type>(first, steps, from, pitch); });
  }

 private:
  template <class T>
  T* at(int lane, int64_t step) const {
    return static_cast<T*>(data_) + (offsets_[lane] + step * stride_);
  }

  template <class T>
  [[gnu::noinline]] void load_as(int64_t first, int steps, Floats* to, int pitch) const {
    if (are_adjacent_ || are_same_) {
      for (int step = 0; step < steps; ++step) {
        to[step * pitch] = count_ == 0 ? Floats{}
                           : are_same_ ? broadcast(to_float(*at<T>(0, first + step)))
                                       : Line<T>{at<T>(0, first + step), 1}.load(0, count_);
      }
      return;
    }
    for_each_vector(steps, [&](int64_t step, int taken) {
      Floats rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        rows[lane] = lane < count_ ? Line<T>{at<T>(lane, first), stride_}.load(step, taken) : Floats{};
      transpose(rows);
      for (int row = 0; row < taken; ++row) to[(step + row) * pitch] = rows[row];
    });
  }

  template <class T>
  [[gnu::noinline]] void store_as(int64_t first, int steps, const Floats* from, int pitch) const {
    if (are_adjacent_) {
      for (int step = 0; step < steps && count_ > 0; ++step)
        Line<T>{at<T>(0, first + step), 1}.store(0, count_, from[step * pitch]);
      return;
    }
    for_each_vector(steps, [&](int64_t step, int taken) {
      Floats rows[kLanes];
      for (int row = 0; row < kLanes; ++row) rows[row] = row < taken ? from[(step + row) * pitch] : Floats{};
      transpose(rows);
      for (int lane = 0; lane < count_; ++lane)
        Line<T>{at<T>(lane, first), stride_}.store(step, taken, rows[lane]);
    });
  }

  void* data_ = nullptr;
  DType dtype_ = DType::float32;
  int64_t stride_ = 0, offsets_[kLanes];
  int count_ = 0;
  bool are_adjacent_ = true, are_same_ = true;
};

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
