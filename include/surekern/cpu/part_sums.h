// Part sums on the CPU.
#pragma once

#include "surekern/core/part_sums.h"
#include "surekern/cpu/parallel.h"

namespace surekern::detail {
inline namespace SUREKERN_ISA {

/// Enough for many threads, whose number must not decide the order of a sum. Large parts are fewer: the
/// allocator maps a buffer of 32 MiB afresh, and every call would pay for its page faults.
inline int64_t most_cpu_parts(const PartSums& one_part) {
  constexpr int64_t kFewest = 32, kMost = 256, kBufferFloats = 1 << 22;
  return lesser(greater(kBufferFloats / greater<int64_t>(one_part.floats(), 1), kFewest), kMost);
}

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
    for (int64_t i = 0; i < count; ++i) sums.store_total(plane, first + i, float(totals[i]));
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
