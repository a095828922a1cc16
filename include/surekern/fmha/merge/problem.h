// merge_attention's rows, and the arithmetic that both devices share.
#pragma once

#include <cmath>

#include "surekern/core/strided.h"

namespace surekern::detail::fmha {

/// Each part's share of a row. A part without keys has share 0, and its values must not be read as numbers.
struct MergeShares {
  float a, b, lse;

  static SUREKERN_HOST_DEVICE MergeShares of(float lse_a, float lse_b) {
    if (lse_a == -kInfinity && lse_b == -kInfinity) return {0, 0, -kInfinity};
    const float ratio = lse_a == lse_b ? 1 : expf(-fabsf(lse_a - lse_b));
    const float larger = 1 / (1 + ratio), smaller = ratio * larger;
    return lse_a < lse_b ? MergeShares{smaller, larger, lse_b + log1pf(ratio)}
                         : MergeShares{larger, smaller, lse_a + log1pf(ratio)};
  }
};

/// The first `kWide` arrays have `width` columns, and the others one float32 a row.
template <int kWide, int kArrays>
struct MergeRows {
  using Offsets = typename Rows<kArrays>::Offsets;

  Rows<kArrays> rows;
  Strided<1> arrays[kArrays];
  int64_t width;

  template <class... Arrays>
  explicit MergeRows(const Array& first, const Arrays&... rest)
      : rows(without_last(first.shape), {&first.strides, &rest.strides...}),
        arrays{Strided<1>(first), Strided<1>(rest)...},
        width(first.shape.back()) {}

  template <class T>
  SUREKERN_HOST_DEVICE T* row(int array, const Offsets& offsets) const {
    return static_cast<T*>(arrays[array].data) + offsets.of[array];
  }

  bool has_whole_chunks(int chunk) const {
    for (int array = 0; array < kWide; ++array) {
      if (!arrays[array].has_aligned_runs(0, 16) || !rows.steps_by(array, chunk)) return false;
    }
    return width % chunk == 0;
  }
};

struct MergeProblem : MergeRows<3, 6> {
  enum { kOutA, kOutB, kOut, kLseA, kLseB, kLse };
  using MergeRows::MergeRows;
};

struct MergeGradientProblem : MergeRows<5, 10> {
  enum { kOutA, kOutB, kGradOut, kGradOutA, kGradOutB, kLseA, kLseB, kGradLse, kGradLseA, kGradLseB };
  using MergeRows::MergeRows;

  /// `product` is grad_out . (out_a - out_b), which counts only if both parts have a share.
  SUREKERN_HOST_DEVICE void store_lse_gradients(const Offsets& offsets, MergeShares shares,
                                                float product) const {
    const float grad_lse = arrays[kGradLse] ? *row<float>(kGradLse, offsets) : 0.0f;
    if (shares.a == 0 || shares.b == 0) product = 0;
    *row<float>(kGradLseA, offsets) = shares.a == 0 ? 0 : shares.a * fmaf(shares.b, product, grad_lse);
    *row<float>(kGradLseB, offsets) = shares.b == 0 ? 0 : shares.b * fmaf(-shares.a, product, grad_lse);
  }
};

template <class Problem>
SUREKERN_HOST_DEVICE MergeShares shares_of(const Problem& problem, const typename Problem::Offsets& offsets) {
  return MergeShares::of(*problem.template row<float>(Problem::kLseA, offsets),
                         *problem.template row<float>(Problem::kLseB, offsets));
}

}  // namespace surekern::detail::fmha
