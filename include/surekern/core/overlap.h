// Whether strided arrays share memory, decided exactly, so that interleaved views pass.
//
// Two elements meet when a sum of strides times bounded indices equals the distance between the arrays.
// A depth-first search from the largest stride solves that; for layouts that slicing makes, it tries one or
// two indices an axis.
#pragma once

#include <cstdlib>
#include <numeric>

#include "surekern/core/view.h"

namespace surekern::detail {

/// The sums of `step * index`, each index from 0 to its `last`.
class BoundedSums {
 public:
  void add(int64_t step, int64_t last) {
    if (step == 0 || last <= 0) return;
    int place = 0;
    while (place < count_ && terms_[place].step > step) ++place;
    if (place < count_ && terms_[place].step == step) {
      terms_[place].last += last;
      return;
    }
    for (int moved = count_++; moved > place; --moved) terms_[moved] = terms_[moved - 1];
    terms_[place] = {step, last, 0, 0};
  }

  /// Also true if the search gives up: the safe answer.
  bool reaches(int64_t target) {
    int64_t most = 0, divisor = 0;
    for (int term = count_ - 1; term >= 0; --term) {
      terms_[term].most_after = most;
      most += terms_[term].step * terms_[term].last;
      terms_[term].divisor = divisor = std::gcd(divisor, terms_[term].step);
    }
    return target >= 0 && search(0, target);
  }

 private:
  struct Term {
    int64_t step, last;
    int64_t most_after;  // the largest sum of the smaller terms
    int64_t divisor;     // divides every sum of this and the smaller terms
  };

  bool search(int first, int64_t target) {
    if (first == count_) return target == 0;
    const Term& term = terms_[first];
    if (target % term.divisor != 0) return false;
    const int64_t lowest = ceil_div(greater<int64_t>(target - term.most_after, 0), term.step);
    for (int64_t index = lesser(term.last, target / term.step); index >= lowest; --index) {
      if (--tries_left_ < 0 || search(first + 1, target - index * term.step)) return true;
    }
    return false;
  }

  Term terms_[2 * kMaxRank + 1];
  int count_ = 0;
  int64_t tries_left_ = 1 << 24;
};

inline int64_t step_bytes(const Array& array, int axis) {
  return array.shape[axis] > 1 ? std::abs(array.strides[axis]) * size_of(array.dtype) : 0;
}

/// The addresses of a non-empty array's first and last byte.
struct Extent {
  int64_t first, last;

  Extent() = default;
  explicit Extent(const Array& array) {
    first = int64_t(reinterpret_cast<uintptr_t>(array.data));
    last = first + size_of(array.dtype) - 1;
    for (int axis = 0; axis < array.rank(); ++axis) {
      const int64_t reach = (array.shape[axis] - 1) * array.strides[axis] * size_of(array.dtype);
      (reach < 0 ? first : last) += reach;
    }
  }

  bool meets(const Extent& other) const { return first <= other.last && other.first <= last; }
};

inline bool share_memory(const Array& a, const Array& b) {
  if (!a || !b || a.empty() || b.empty()) return false;
  const Extent extent_a(a), extent_b(b);
  if (!extent_a.meets(extent_b)) return false;

  // Count a's bytes up from its first and b's down from its last.
  BoundedSums sums;
  for (const Array* array : {&a, &b}) {
    for (int axis = 0; axis < array->rank(); ++axis) {
      sums.add(step_bytes(*array, axis), array->shape[axis] - 1);
    }
  }
  // Bytes within the two elements are tried one by one. As a term, their step of 1 would defeat the divisor
  // test.
  for (int within = 0; within <= size_of(a.dtype) + size_of(b.dtype) - 2; ++within) {
    if (sums.reaches(extent_b.last - extent_a.first - within)) return true;
  }
  return false;
}

inline bool overlaps_itself(const Array& array) {
  if (array.empty() || array.strides == row_major_strides(array.shape)) return false;
  // Two indices first differ on `axis`, by 1 or more; on later axes they differ by any amount, either way.
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (array.shape[axis] == 1) continue;
    BoundedSums sums;
    sums.add(step_bytes(array, axis), array.shape[axis] - 2);
    int64_t target = -step_bytes(array, axis);
    for (int later = axis + 1; later < array.rank(); ++later) {
      sums.add(step_bytes(array, later), 2 * (array.shape[later] - 1));
      target += step_bytes(array, later) * (array.shape[later] - 1);
    }
    if (sums.reaches(target)) return true;
  }
  return false;
}

inline bool same_elements(const Array& a, const Array& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace surekern::detail
