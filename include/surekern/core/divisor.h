// Division by a number that the host knows before a launch.
#pragma once

#include "surekern/core/config.h"

namespace surekern::detail {

/// Divides numbers under 2^31 by a multiplication. Its own value is at most 2^30, and 0 counts as 1.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value)
      : value_(unsigned(greater<int64_t>(value, 1))), shift_(31 + bits_for(value_)) {
    multiplier_ = unsigned(ceil_div<uint64_t>(uint64_t{1} << shift_, value_));
  }

  SUREKERN_HOST_DEVICE unsigned quotient(unsigned number) const {
    return unsigned(uint64_t{number} * multiplier_ >> shift_);
  }
  SUREKERN_HOST_DEVICE unsigned remainder(unsigned number) const {
    return number - quotient(number) * value_;
  }

 private:
  unsigned value_, shift_, multiplier_;
};

}  // namespace surekern::detail
