// Part sums on the CPU.
#pragma once

#include "surekern/core/part_sums.h"
#include "surekern/cpu/parallel.h"

namespace surekern::detail {
inline namespace SUREKERN_ISA {

/// Enough for any number of threads, which must not decide the order of a sum.
inline constexpr int64_t kMostCpuParts = 256;

inline Status add_parts(const PartSums& sums, Cpu cpu) {
  constexpr int64_t kBand = 256;
  const int64_t bands = ceil_div(sums.columns, kBand);
  return parallel_for(cpu, {sums.planes * bands, (sums.parts + 1) * kBand}, [&](int64_t task, float*) {
    const int plane = int(task / bands);
    const int64_t first = task % bands * kBand, count = lesser(kBand, sums.columns - first);
    if (!sums.totals[plane]) return;
    double totals[kBand] = {};
    for (int64_t part = 0; part < sums.parts; ++part) {
      const float* from = sums.at(part, plane, first);
      for (int64_t i = 0; i < count; ++i) totals[i] += from[i];
    }
    for (int64_t i = 0; i < count; ++i) sums.totals[plane].set_real(float(totals[i]), first + i);
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
