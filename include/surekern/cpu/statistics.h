// A row's statistics on the CPU.
#pragma once

#include "surekern/core/statistics.h"
#include "surekern/cpu/line.h"

namespace surekern::detail {
inline namespace SUREKERN_ISA {

/// Of `values(first, count)` over a row, in an order that follows from the width alone.
template <class Values>
[[gnu::always_inline]] inline Moments moments_of(int64_t width, Values values) {
  constexpr int kChains = 4;        // hide the latency of an addition
  constexpr int64_t kBlock = 4096;  // partial sums keep the error of very wide rows small
  Floats sum{}, squares{};
  for (int64_t first = 0; first < width;) {
    const int64_t end = lesser(first + kBlock, width);
    Floats sums[kChains] = {}, square_sums[kChains] = {};
    const auto add = [&](int chain, Floats terms) {
      sums[chain] += terms;
      square_sums[chain] = multiply_add(terms, terms, square_sums[chain]);
    };
    for (; first + kChains * kLanes <= end; first += kChains * kLanes) {
      for (int chain = 0; chain < kChains; ++chain) add(chain, values(first + chain * kLanes, kLanes));
    }
    for (; first < end; first += kLanes) add(0, values(first, int(lesser<int64_t>(kLanes, end - first))));
    sum += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    squares += (square_sums[0] + square_sums[1]) + (square_sums[2] + square_sums[3]);
  }
  return {sum_lanes(sum), sum_lanes(squares)};
}

/// Reads the row again only if it is rough.
template <class Element>
RowStatistics statistics_of(const RowForm& form, Moments raw, Line<Element> values) {
  RowStatistics row(form, 1 / float(form.width), raw);
  if (!row.is_rough) return row;
  row.refine(form, moments_of(form.width, [=](int64_t first, int count) {
               return first_lanes((values.load(first, count) - row.mean) * row.unit, count, 0);
             }));
  return row;
}

inline Floats normalised(Floats values, const RowStatistics& row) {
  return multiply_add(values - row.mean, broadcast(row.inverse_deviation), broadcast(row.offset));
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
