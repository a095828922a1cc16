// How rope is laid out on a GPU.
//
// A thread goes through several heads of one token, and has the same few pairs in each, so it loads their
// angles once. A row of a block is the lanes that share those heads: an item.
#pragma once

#include "surekern/core/device.h"
#include "surekern/rope/backward/problem.h"

namespace surekern::detail::rope {

inline constexpr int kRopeMaxThreads = kMaxRopeHeadSize / 2;

/// On a multiprocessor, as the kernels' registers allow.
SUREKERN_HOST_DEVICE constexpr int resident_rope_threads(bool normalises) {
  return normalises ? kRopeMaxThreads : 2 * kRopeMaxThreads;
}

/// How a thread reaches its pairs.
enum class Access {
  wide_halves,    ///< A chunk in each half of the head.
  medium_halves,  ///< Half a chunk.
  narrow_halves,  ///< A word.
  interleaved,    ///< One chunk.
  single,         ///< One pair, with any strides.
};

SUREKERN_HOST_DEVICE constexpr int pairs_in(Access access, int element_bytes) {
  return access == Access::wide_halves     ? 16 / element_bytes
         : access == Access::medium_halves ? 8 / element_bytes
         : access == Access::narrow_halves ? 4 / element_bytes
         : access == Access::interleaved   ? 8 / element_bytes
                                           : 1;
}

/// A thread takes so many at a time. Whole chunks then make 64 bytes in flight, over all the `inputs`.
SUREKERN_HOST_DEVICE constexpr int heads_in(Access access, int element_bytes, int inputs) {
  return lesser(32 / (pairs_in(access, element_bytes) * element_bytes), 4) / inputs;
}

/// How a token's queries, or its keys, are dealt out: item i has heads i, i + items, and so on.
struct Deal {
  int64_t items = 0;
  int64_t full_items = 0;  ///< The others have one head less.
  int most_heads = 0;

  Deal() = default;
  Deal(int64_t heads, int limit) : items(ceil_div<int64_t>(heads, limit)) {
    if (heads == 0) return;
    most_heads = int(ceil_div(heads, items));
    full_items = heads - (most_heads - 1) * items;
  }

  SUREKERN_HOST_DEVICE int heads_of(int64_t item) const { return most_heads - (item >= full_items); }
  /// Of an item. Finding its addresses and angles takes about as long as three heads.
  int cost() const { return most_heads + 3; }
};

struct RopePlan {
  Access access;
  /// With a norm, the lanes are a power of two, and those past the head only take part in its sums.
  int lanes, rows;
  Deal deals[2];

  SUREKERN_HOST_DEVICE int64_t items_per_token() const { return deals[0].items + deals[1].items; }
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

inline RopePlan plan_rope(const RopeProblem& problem, int element_bytes, const GpuFacts& gpu,
                          const Strided<4>* inputs = nullptr) {
  RopePlan plan{Access::single, 0, 0, {}};
  for (const Access access :
       {Access::narrow_halves, Access::medium_halves, Access::wide_halves, Access::interleaved}) {
    if (allows(problem, inputs, access, element_bytes)) plan.access = access;
  }
  bool has_to_pass = problem.normalises();
  for (const Heads& heads : problem.heads) has_to_pass |= heads.in.data != heads.out.data;
  const int pairs = has_to_pass ? problem.pairs() : problem.turned_pairs;
  plan.lanes = greater(pairs / pairs_in(plan.access, element_bytes), 1);
  if (problem.normalises()) plan.lanes = 1 << bits_for(plan.lanes);
  plan.rows = greater((inputs ? 256 : 128) / plan.lanes, 1);

  // Long items share their cost among more heads, but spread the accesses to memory more widely, and may
  // leave much of the last wave idle.
  const int most_heads = problem.normalises() ? 8 : 2 * heads_in(plan.access, element_bytes, 1);
  const int64_t wave = gpu.multiprocessors * resident_rope_threads(problem.normalises()) / plan.lanes;
  int64_t least_cost = INT64_MAX;
  for (int limit = 1; limit <= most_heads; limit *= 2) {
    const Deal q(problem.heads[0].count, limit), k(problem.heads[1].count, limit);
    const int64_t cost = ceil_div(problem.tokens * (q.items + k.items), wave) * greater(q.cost(), k.cost());
    if (cost >= least_cost) continue;
    least_cost = cost;
    plan.deals[0] = q;
    plan.deals[1] = k;
  }
  return plan;
}

/// Of the backward pass with a weight: as many as are resident at once, shared by the queries and the keys
/// according to their work.
struct GradientBlocks {
  int64_t of[2];

  GradientBlocks(const RopeProblem& problem, const RopePlan& plan, const GpuFacts& gpu) {
    const int resident = gpu.multiprocessors * (kRopeMaxThreads / (plan.lanes * plan.rows));
    const int64_t all = greater<int64_t>(lesser<int64_t>(resident, kMostRopeParts), 2);
    const auto work = [&](int which) { return double(plan.deals[which].items) * plan.deals[which].cost(); };
    const double key_share = work(1) / greater(work(0) + work(1), 1.0);
    of[1] = lesser(int64_t(std::ceil(key_share * double(all))), all - (work(0) > 0));
    of[0] = all - of[1];
    for (int which = 0; which < 2; ++which)
      of[which] = lesser(of[which], ceil_div<int64_t>(problem.tokens * plan.deals[which].items, plan.rows));
  }
};

}  // namespace surekern::detail::rope
