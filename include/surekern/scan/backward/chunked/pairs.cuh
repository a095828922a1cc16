// What both rules' pair kernels share. They find the gradients of q, k and the decays within a span, from the
// trail of the two walks.
//
// A later token t reads what an earlier one s has added. With c the cumulative log-decay in the span, S the
// state before it, and dS the gradient of the state after it:
//
//   G[t, s] = exp(c[t] - c[s]) dy[t] . u[s]
//   dq[t]   = exp(c[t]) dy[t] S            + sum over s <= t of G[t, s] k[s]
//   dk[s]   = exp(c[last] - c[s]) u[s] dS  + sum over t >= s of G[t, s] q[t]
//
// A warp owns 16 rows of dq or dk. The heads of a group share q and k, so their G are added up first, and
// multiplied once.
//
// A log-decay's gradient is the sum of G[t, s] q[t] . k[s] over the pairs that it lies between. For the last
// token's successor these are the `crossing` pairs. Each step back adds a token's `balance`: the pairs in
// which it is the later one, less those in which it is the earlier. A token's pair with itself is in neither.
// The pairs in which a token is the earlier one, or both, also give its `direct` term: v du, or e du.
#pragma once

#include "surekern/cuda/accumulator_rows.cuh"
#include "surekern/scan/backward/chunked/pair_stages.cuh"
#include "surekern/scan/chunked/kept.cuh"

namespace surekern::detail::scan {

/// 16 x 16 of an input.
template <class T>
struct InputBlock {
  Pack<T, 8> elements;

  template <class Tile>
  static SUREKERN_DEVICE InputBlock load(Tile& tile, int row, int column) {
    InputBlock block;
    load_left(block.elements.words, tile, row, 0, column);
    return block;
  }

  /// Exactly, as an operand beside computed ones.
  SUREKERN_DEVICE Like<T> widened() const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {elements};
    } else {
      return Fine::of(block_of([&](int i) { return elements[i]; }).values);
    }
  }
};

/// sums += first * second^T, with `second` at this place in a tile.
template <class T, class Tile>
SUREKERN_DEVICE void add_input_product(float* sums, const InputBlock<T>& first, Tile& tile, int row,
                                       int column) {
  uint32_t second[4];
  load_right_transposed(second, tile, row, column);
  add_product<T>(sums, first.elements.words, second);
}

/// One number for each of a thread's two rows.
struct ByRow {
  float of[2];

  static SUREKERN_DEVICE ByRow load(const float* sixteen) {
    return {{sixteen[Block::row(0)], sixteen[Block::row(1)]}};
  }
  SUREKERN_DEVICE float at(int value) const { return of[Block::half_of(value)]; }

  /// The diagonal's element in the lane that has it, and 0 in the others.
  static SUREKERN_DEVICE ByRow diagonal_of(const Block& block) {
    const int place = Block::row(0) - Block::first_column();
    const auto own = [&](int first) {
      return place == 0 ? block.values[first] : place == 1 ? block.values[first + 1] : 0;
    };
    return {{own(0), own(6)}};
  }
};

template <class Value>
SUREKERN_DEVICE ByRow by_row(Value value) {
  return {{value(0), value(1)}};
}

/// The decay between each of a warp's tokens and the state before the span, or after it.
template <int kSpan>
SUREKERN_DEVICE ByRow decays_to_state(const SpanDecays<kSpan>& decays, int row, bool is_before) {
  const ByRow own = ByRow::load(decays.log_sums + row);
  return by_row([&](int half) {
    return fast_exp2(is_before ? own.of[half] : decays.log_sums[kSpan - 1] - own.of[half]);
  });
}

/// The gradient of a warp's 16 rows of q or k.
template <class T, int kEntries>
class KeyGradient {
 public:
  SUREKERN_DEVICE KeyGradient() { sums_.clear(); }

  /// Adds `factors` times a block of a product with a state. Adds its dots with the rows' `keys` to `dots`.
  template <class Tile>
  SUREKERN_DEVICE void add_through_state(const float* product, int entry, ByRow factors, Tile& keys, int row,
                                         ByRow& dots) {
    const auto own = InputBlock<T>::load(keys, row, entry);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      dots.of[Block::half_of(i)] = fmaf(product[i], own.elements[i], dots.of[Block::half_of(i)]);
      sums_.values[entry / 2 + i] = fmaf(product[i], factors.at(i), sums_.values[entry / 2 + i]);
    }
  }

  /// Takes away each row's part along its key.
  template <class Tile>
  SUREKERN_DEVICE void project(ByRow inverse_squares, Tile& keys, int row) {
    const auto for_each_value = [&](auto body) {
#pragma unroll
      for (int entry = 0; entry < kEntries; entry += 16) {
        const auto own = InputBlock<T>::load(keys, row, entry);
#pragma unroll
        for (int i = 0; i < 8; ++i) body(sums_.values[entry / 2 + i], own.elements[i], Block::half_of(i));
      }
    };
    ByRow along{};
    for_each_value([&](float sum, float key, int half) { along.of[half] = fmaf(sum, key, along.of[half]); });
    along = by_row([&](int half) { return warp_sum(along.of[half], 4) * inverse_squares.of[half]; });
    for_each_value([&](float& sum, float key, int half) { sum = fmaf(-along.of[half], key, sum); });
  }

  /// Adds G times the other tokens' keys, from `row` on. When keys repeat, its terms are large and cancel.
  template <class Tile>
  SUREKERN_DEVICE void add_pairs(const Fine& weights, Tile& keys, int row) {
#pragma unroll
    for (int entry = 0; entry < kEntries; entry += 16) {
      uint32_t words[4];
      load_right(words, keys, row, entry);
      add_outer(sums_.values + entry / 2, weights,
                InputBlock<T>{{{words[0], words[2], words[1], words[3]}}}.widened());
    }
  }

  SUREKERN_DEVICE Accumulator<kEntries>& sums() { return sums_; }

  SUREKERN_DEVICE void store(const GradientParams& params, const PairPlan& plan, const PairWork& work,
                             bool is_q, int first_row) const {
    const GradientProblem& problem = params.problem;
    const Strided<4>& total = is_q ? problem.grad_q : problem.grad_k;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + Block::row(half), size = problem.state_size,
                count = row < work.tokens ? size : 0;
      const auto value = [&](int eight, int i) { return sums_.values[4 * eight + 2 * half + i]; };
      const auto word = [&](int eight) { return pack_pair<T>(value(eight, 0), value(eight, 1)); };
      T* const to = total.at<T>(work.index, work.first + row, work.group);
      if (params.shares.keys) {
        float* const share = params.shares.keys_at(problem, work.index * problem.length + work.first + row,
                                                   work.group, work.part);
        store_row_of_floats<kEntries>(share + (is_q ? 0 : size), 1, size % 2 == 0, count, value);
      } else if (plan.stores_wide) {
        store_row_wide<kEntries>(to, count, word);
      } else {
        store_row_narrow<kEntries>(to, total.strides[3], count, word);
      }
    }
  }

 private:
  Accumulator<kEntries> sums_;
};

/// A thread's part of `kCount` slices of a state, which the copying threads share.
template <class Slice, int kCount>
class StatePart {
  static constexpr int kThreads = kCopyThreads;

 public:
  /// From the first `count`, and otherwise zeros.
  SUREKERN_DEVICE StatePart(const Slice* slices, int count = kCount) {
    const int thread = fresh_thread_number();
#pragma unroll
    for (int i = 0; i < kEach * Slice::kTerms; ++i) {
      const int chunk = i / Slice::kTerms * kThreads + thread, slice = chunk / Slice::kChunksEach;
      const bool is_there =
          (count == kCount && kCount * Slice::kChunksEach % kThreads == 0) || slice < lesser(count, kCount);
      chunks_[i] = is_there ? slices[slice].chunks(i % Slice::kTerms)[chunk % Slice::kChunksEach] : uint4{};
    }
  }

  SUREKERN_DEVICE float dot(const Slice* others) const {
    const StatePart other(others);
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 8 * kEach; ++i) sums[i % 2] = fmaf(number(i), other.number(i), sums[i % 2]);
    return sums[0] + sums[1];
  }

 private:
  static constexpr int kEach = ceil_div(kCount * Slice::kChunksEach, kThreads);

  SUREKERN_DEVICE float number(int i) const {
    const auto term = [&](int which) {
      const uint4 words = chunks_[i / 8 * Slice::kTerms + which];
      return Pack<BFloat16, 8>{{words.x, words.y, words.z, words.w}}[i % 8];
    };
    return Slice::kTerms == 1 ? term(0) : term(0) + term(Slice::kTerms - 1);
  }

  uint4 chunks_[kEach * Slice::kTerms];
};

}  // namespace surekern::detail::scan
