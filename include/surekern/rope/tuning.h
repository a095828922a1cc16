// How rope is laid out on a GPU.
//
// A thread holds a few neighbouring pairs of a few heads of one token, so it loads their angles once. A row
// of a block is the lanes that share those heads: an item.
#pragma once

#include "surekern/core/device.h"
#include "surekern/rope/backward/problem.h"

namespace surekern::detail::rope {

inline constexpr int kRopeMaxThreads = kMaxRopeHeadSize / 2;

/// How a thread reaches its pairs.
enum class Access {
  wide_halves,    ///< A chunk in each half of the head.
  narrow_halves,  ///< Two elements in each.
  interleaved,    ///< One chunk.
  single,         ///< One pair, with any strides.
};

SUREKERN_HOST_DEVICE constexpr int pairs_in(Access access, int element_bytes) {
  return access == Access::wide_halves     ? 16 / element_bytes
         : access == Access::narrow_halves ? 2
         : access == Access::interleaved   ? 8 / element_bytes
                                           : 1;
}

/// As many as keep 64 bytes of a thread in flight, over all the `inputs`.
SUREKERN_HOST_DEVICE constexpr int heads_in(Access access, int element_bytes, int inputs) {
  return lesser(32 / (pairs_in(access, element_bytes) * element_bytes), 8) / inputs;
}

struct RopePlan {
  Access access;
  /// With a norm, the lanes are a power of two, and those past the head only take part in its sums.
  int lanes, rows;
  int64_t groups[2];  ///< A token's items, of queries and of keys.
  int tokens_ahead;
};

/// Whether all of a kernel's arrays allow the access. `inputs` are more arrays like the heads, or null.
inline bool allows(const RopeProblem& problem, const Strided<4>* inputs, Access access, int element_bytes) {
  const int pairs = pairs_in(access, element_bytes), run = access == Access::interleaved ? 2 * pairs : pairs;
  const auto has_runs = [](const auto& array, int axis, int count) {
    return !array || array.has_aligned_runs(axis, lesser(count * size_of(array.dtype), 16));
  };
  bool allowed = problem.interleaved == (access == Access::interleaved) && problem.size % (2 * pairs) == 0 &&
                 problem.turned_pairs % pairs == 0 && has_runs(problem.cos, 2, pairs) &&
                 has_runs(problem.sin, 2, pairs);
  for (int which = 0; which < 2; ++which) {
    const Heads& heads = problem.heads[which];
    allowed &=
        heads.count == 0 || (has_runs(heads.in, 3, run) && has_runs(heads.out, 3, run) &&
                             has_runs(heads.weight, 0, run) && (!inputs || has_runs(inputs[which], 3, run)));
  }
  return allowed;
}

inline RopePlan plan_rope(const RopeProblem& problem, int element_bytes, const Strided<4>* inputs = nullptr) {
  RopePlan plan{Access::single, 0, 0, {}, 0};
  for (const Access access : {Access::narrow_halves, Access::wide_halves, Access::interleaved}) {
    if (allows(problem, inputs, access, element_bytes)) plan.access = access;
  }
  bool has_to_pass = problem.normalises();
  for (int which = 0; which < 2; ++which) {
    const Heads& heads = problem.heads[which];
    plan.groups[which] = ceil_div<int64_t>(heads.count, heads_in(plan.access, element_bytes, inputs ? 2 : 1));
    has_to_pass |= heads.in.data != heads.out.data;
  }
  const int pairs = has_to_pass ? problem.pairs() : problem.turned_pairs;
  plan.lanes = greater(pairs / pairs_in(plan.access, element_bytes), 1);
  if (problem.normalises()) plan.lanes = 1 << bits_for(plan.lanes);
  plan.rows = greater((inputs ? 256 : 128) / plan.lanes, 1);
  plan.tokens_ahead =
      int((int64_t{0} << 10) / greater<int64_t>((problem.heads[0].count + problem.heads[1].count) *
                                                    problem.size * element_bytes * (inputs ? 2 : 1),
                                                1));
  return plan;
}

/// Of the backward pass with a weight: as many as are resident at once, shared by the queries and the keys
/// according to their work.
struct GradientBlocks {
  int64_t of[2];

  GradientBlocks(const RopeProblem& problem, const RopePlan& plan, const GpuFacts& gpu) {
    const int resident = gpu.multiprocessors * (kRopeMaxThreads / (plan.lanes * plan.rows));
    const int64_t all = greater<int64_t>(lesser<int64_t>(resident, kMostRopeParts), 2);
    const double key_share = double(plan.groups[1]) / greater(double(plan.groups[0] + plan.groups[1]), 1.0);
    of[1] = lesser(int64_t(std::ceil(key_share * double(all))), all - (plan.groups[0] > 0));
    of[0] = all - of[1];
    for (int which = 0; which < 2; ++which)
      of[which] = lesser(of[which], ceil_div<int64_t>(problem.tokens * plan.groups[which], plan.rows));
  }
};

}  // namespace surekern::detail::rope
