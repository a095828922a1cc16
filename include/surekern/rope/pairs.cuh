// A thread's pairs of a head: their loads and stores, their angles, and sums over the head.
#pragma once

#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/math.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/rope/tuning.h"

namespace surekern::detail::rope {

/// Elements whose float type is known only at run time. They are converted apart from their load, so that
/// several can be in flight.
template <int kCount>
class AnyFloats {
 public:
  SUREKERN_DEVICE void load(const void* data, DType dtype, int64_t offset) {
    if (dtype == DType::float32) {
      floats_ = Pack<float, kCount>::load(static_cast<const float*>(data) + offset);
    } else {
      const auto halves = Pack<Float16, kCount>::load(static_cast<const Float16*>(data) + offset);
      __builtin_memcpy(&floats_, &halves, sizeof halves);
    }
  }

  SUREKERN_DEVICE Pack<float, kCount> widened(DType dtype) const {
    return dtype == DType::float32 ? floats_ : dtype == DType::bfloat16 ? from<BFloat16>() : from<Float16>();
  }

 private:
  template <class T>
  SUREKERN_DEVICE Pack<float, kCount> from() const {
    Pack<T, kCount> halves;
    __builtin_memcpy(&halves, &floats_, sizeof halves);
    return Pack<float, kCount>::of([&](int i) { return halves[i]; });
  }

  Pack<float, kCount> floats_{};
};

/// Values are numbered as they lie in the runs: the first members of all pairs, then the second, unless they
/// are interleaved.
template <class T, Access kAccess>
class ThreadPairs {
 public:
  static constexpr int kPairs = pairs_in(kAccess, sizeof(T)), kValues = 2 * kPairs;
  static constexpr int kRuns = kAccess == Access::interleaved ? 1 : 2, kRun = kValues / kRuns;
  /// Within a head.
  using Offset = std::conditional_t<kAccess == Access::single, int64_t, int>;

  template <class Element>
  struct Held {
    Pack<Element, kRun> runs[kRuns];

    SUREKERN_DEVICE float operator[](int value) const { return runs[value / kRun][value % kRun]; }

    /// As in `Pack`.
    SUREKERN_DEVICE Held afresh() const {
      Held held;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) held.runs[run] = runs[run].afresh();
      return held;
    }

    template <class Value>
    static SUREKERN_DEVICE Held of(Value value) {
      Held held;
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        held.runs[run] = Pack<Element, kRun>::of([&](int i) { return value(run * kRun + i); });
      return held;
    }
  };

  SUREKERN_DEVICE explicit ThreadPairs(const RopeProblem& problem)
      : problem_(problem), columns_(problem.columns_of(first_pair())) {}

  SUREKERN_DEVICE bool turns() const { return first_pair() < problem_.turned_pairs; }
  SUREKERN_DEVICE int column(int value) const {
    return (value < kRun ? columns_.first : columns_.second) + value % kRun;
  }
  SUREKERN_DEVICE bool has_run(int run) const {
    return first_pair() < problem_.pairs() && (kAccess != Access::single || column(run) < problem_.size);
  }

  /// Goes through an item's heads in one array.
  class Cursor {
   public:
    SUREKERN_DEVICE Cursor(const ThreadPairs& pairs, const Strided<4>& array, Token token, int64_t item,
                           const Deal& deal)
        : pairs_(pairs),
          at_(computed_here(array.at<T>(token.sequence, token.index, item) +
                            along(array.strides[3], pairs.column(0)))),
          step_(deal.items * array.strides[2]),
          between_runs_(along(array.strides[3], pairs.column(kValues - 1) - (kRun - 1) - pairs.column(0))) {}

    /// The next heads. Past the first `count` they are zeros.
    template <int kHeads>
    SUREKERN_DEVICE void load(Held<T> (&heads)[kHeads], int count) {
#pragma unroll
      for (int head = 0; head < kHeads; ++head, at_ += step_) {
        heads[head] = {};
        for_each_run(head < count, [&](int run, T* at) { heads[head].runs[run] = Pack<T, kRun>::load(at); });
      }
    }

    SUREKERN_DEVICE void store(const Held<T>& head, bool exists) {
      for_each_run(exists, [&](int run, T* at) { head.runs[run].store(at); });
      at_ += step_;
    }

    /// Brings what `load` will read next into L2.
    template <int kHeads>
    SUREKERN_DEVICE void prefetch(int count) const {
      Cursor ahead = *this;
#pragma unroll
      for (int head = 0; head < kHeads; ++head, ahead.at_ += step_)
        ahead.for_each_run(head < count, [](int, T* at) { prefetch_to_l2(at); });
    }

    SUREKERN_DEVICE const T* address() const { return at_; }

   private:
    template <class Visit>
    SUREKERN_DEVICE void for_each_run(bool exists, Visit visit) const {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (exists & pairs_.has_run(run)) visit(run, at_ + run * between_runs_);
      }
    }

    const ThreadPairs& pairs_;
    T* at_;
    int64_t step_;
    Offset between_runs_;
  };

  /// With their offset.
  SUREKERN_DEVICE Held<float> load_weights(const Strided<1>& weight) const {
    AnyFloats<kRun> runs[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (weight && has_run(run))
        runs[run].load(weight.data, weight.dtype, along(weight.strides[0], column(run * kRun)));
    }
    Held<float> weights;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) weights.runs[run] = runs[run].widened(weight.dtype);
    return Held<float>::of([&](int value) { return weights[value] + problem_.weight_offset; });
  }

  struct Angles {
    Pack<float, kPairs> cos, sin;

    /// One value of what the `values` become.
    template <class Values>
    SUREKERN_DEVICE float turn(const Values& values, int value) const {
      const int pair = kRuns == 1 ? value / 2 : value % kPairs, partner = value ^ (kRuns == 1 ? 1 : kPairs);
      return fmaf(values[value], cos[pair],
                  __fmul_rn(values[partner], value < partner ? -sin[pair] : sin[pair]));
    }
  };

  /// As far as they are known without a load: with positions, the tables' addresses are in their first row.
  struct AngleAddresses {
    const char *position, *cos, *sin;
  };

  SUREKERN_DEVICE AngleAddresses find_angles(Token token) const {
    const auto address = [](const auto& array, int64_t offset) {
      return computed_here(static_cast<const char*>(array.data) + offset * size_of(array.dtype));
    };
    const auto in = [&](const Strided<3>& table) {
      return address(table, table.offset(token.sequence, problem_.positions ? 0 : token.index) +
                                along(table.strides[2], first_pair()));
    };
    return {address(problem_.positions, problem_.positions.offset(token.sequence, token.index)),
            in(problem_.cos), in(problem_.sin)};
  }

  /// Starts the loads, and returns a function that gives the angles, or NaN for a position out of range.
  SUREKERN_DEVICE auto load_angles(AngleAddresses addresses, bool exists) const {
    int64_t row = exists && turns() ? 0 : -1;
    if (row == 0 && problem_.positions) {
      row = load_integer(addresses.position, problem_.positions.dtype, 0);
      if (row >= problem_.table_rows) row = -1;
    }
    AnyFloats<kPairs> cos, sin;
    if (row >= 0) {
      cos.load(addresses.cos, problem_.cos.dtype, row * problem_.cos.strides[1]);
      sin.load(addresses.sin, problem_.sin.dtype, row * problem_.sin.strides[1]);
    }
    return [cos, sin, &problem = problem_, direction = row < 0 && exists ? kNaN : problem_.direction] {
      const Pack<float, kPairs> sines = sin.widened(problem.sin.dtype);
      return Angles{cos.widened(problem.cos.dtype),
                    Pack<float, kPairs>::of([&](int i) { return sines[i] * direction; })};
    };
  }

  /// The sum of `a(value) * b(value)` over each of several heads. All the block's threads call it together.
  /// Its order is one tree over the pairs, so it does not depend on the access.
  template <int kHeads, class Left, class Right>
  static SUREKERN_DEVICE void dot_products(float (&sums)[kHeads], Left a, Right b) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      const auto of_pair = [&](int pair) {
        const int first = kRuns == 1 ? 2 * pair : pair, second = first + (kRuns == 1 ? 1 : kPairs);
        return fmaf(a(head, first), b(head, first), __fmul_rn(a(head, second), b(head, second)));
      };
      sums[head] = sum_in_pairs<kPairs>(of_pair);
    }
    sum_over_lanes(sums, lesser(blockDim.x, 32u));
    if (blockDim.x <= 32) return;
    __shared__ float of_warps[kHeads][kRopeMaxThreads / 32];
    const unsigned warps = blockDim.x / 32, first_warp = threadIdx.y * warps;
    __syncthreads();  // the last sums have been read
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (threadIdx.x % 32 == 0) of_warps[head][first_warp + threadIdx.x / 32] = sums[head];
    }
    __syncthreads();  // these are written
#pragma unroll
    for (int head = 0; head < kHeads; ++head)
      sums[head] = of_warps[head][first_warp + (threadIdx.x & (warps - 1))];
    sum_over_lanes(sums, warps);
  }

  /// All the block's threads call it together.
  template <int kHeads>
  SUREKERN_DEVICE void find_inverse_deviations(Held<T> (&heads)[kHeads], float (&inverses)[kHeads]) const {
    const RowForm form{problem_.size, problem_.form.eps, false, true};
    const float per_column = fast_reciprocal(float(problem_.size));
    float squares[kHeads];
    const auto value_of = [&](int head, int value) { return heads[head][value]; };
    dot_products(squares, value_of, value_of);
    const auto forget_floats = [&] {
#pragma unroll
      for (int head = 0; head < kHeads; ++head) heads[head] = heads[head].afresh();
    };
    forget_floats();
    const auto statistics = [&](int head) { return RowStatistics(form, per_column, {0, squares[head]}); };
    bool is_rough = false;
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      inverses[head] = statistics(head).inverse_deviation;
      is_rough |= statistics(head).is_rough;
    }
    if (__builtin_expect(!(blockDim.x <= 32 ? __any_sync(kWholeWarp, is_rough) : __syncthreads_or(is_rough)),
                         1))
      return;
    float rescaled[kHeads];
    const auto in_unit = [&](int head, int value) {
      return __fmul_rn(heads[head][value], statistics(head).unit);
    };
    dot_products(rescaled, in_unit, in_unit);
    forget_floats();
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      RowStatistics row = statistics(head);
      if (row.is_rough) row.refine(form, {0, rescaled[head]});
      inverses[head] = row.inverse_deviation;
    }
  }

 private:
  /// Neighbours first.
  template <int kHeads>
  static SUREKERN_DEVICE void sum_over_lanes(float (&sums)[kHeads], unsigned lanes) {
#pragma unroll 1
    for (unsigned distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (int head = 0; head < kHeads; ++head)
        sums[head] += __shfl_xor_sync(kWholeWarp, sums[head], distance);
    }
  }

  static SUREKERN_DEVICE int first_pair() { return threadIdx.x * kPairs; }
  static SUREKERN_DEVICE Offset along(int64_t stride, int index) {
    return kAccess == Access::single ? Offset(index * stride) : index;
  }

  const RopeProblem& problem_;
  RopeProblem::Columns columns_;
};

/// Calls `body` with the access as a constant.
template <class Body>
Status dispatch_access(Access access, Body body) {
  if (access == Access::wide_halves) return body(std::integral_constant<Access, Access::wide_halves>{});
  if (access == Access::medium_halves) return body(std::integral_constant<Access, Access::medium_halves>{});
  if (access == Access::narrow_halves) return body(std::integral_constant<Access, Access::narrow_halves>{});
  if (access == Access::interleaved) return body(std::integral_constant<Access, Access::interleaved>{});
  return body(std::integral_constant<Access, Access::single>{});
}

}  // namespace surekern::detail::rope
