// Half-open intervals [begin, end) of rows, keys or tokens.
#pragma once

#include "surekern/core/config.h"

namespace surekern::detail {

/// Empty if `end` is not above `begin`.
template <class Int>
struct Interval {
  Int begin, end;

  SUREKERN_HOST_DEVICE bool empty() const { return end <= begin; }
  SUREKERN_HOST_DEVICE bool holds(Int number) const { return number >= begin && number < end; }
  SUREKERN_HOST_DEVICE bool covers(Interval other) const { return begin <= other.begin && end >= other.end; }
  SUREKERN_HOST_DEVICE Interval shifted(Int by) const { return {begin + by, end + by}; }
  SUREKERN_HOST_DEVICE Interval within(Interval other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
};

/// The part of an interval that lies in a tile of `count` from `first` on, counted from `first`.
SUREKERN_HOST_DEVICE Interval<int> in_tile(Interval<int64_t> interval, int64_t first, int count) {
  const auto clamped = [&](int64_t number) {
    return int(greater<int64_t>(lesser<int64_t>(number - first, count), 0));
  };
  return {clamped(interval.begin), clamped(interval.end)};
}

}  // namespace surekern::detail
