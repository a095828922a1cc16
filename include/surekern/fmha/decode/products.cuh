// A decoding warp's two products, for 16 rows of queries against a tile of a 16-bit or a float8 cache.
//
// Float8 is widened to float16 in registers. A lane gets four neighbouring columns of it at once, so the
// columns of Q and of the output are taken in that order too, which costs nothing.
#pragma once

#include "surekern/cuda/mma.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/tile.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/decode/shape.h"

namespace surekern::detail::fmha {

template <class T, class Tiles>
class DecodingProducts {
  static constexpr bool kIsFloat8 = sizeof(typename Tiles::Stored) == 1;
  static constexpr int kSize = Tiles::kHeadSize, kKeys = Tiles::kKeys;
  using Operand = std::conditional_t<kIsFloat8, Float16, T>;

 public:
  using Tile = SwizzledTile<kKeys, Tiles::kRowBytes / 2>;
  using Scores = Accumulator<kKeys>;
  using Weights = Operand16<Operand, kKeys>;
  using Outputs = Accumulator<kSize>;

  /// One of the thread's two rows; zeros if `from` is null. Returns what its products must be multiplied by.
  SUREKERN_DEVICE float load_query(int half, const T* from, int64_t stride, int size) {
    uint32_t words[kSize / 8] = {};
    const bool has_pairs = !Tiles::kOptions || (stride == 1 && reinterpret_cast<uintptr_t>(from) % 4 == 0);
    if (from && has_pairs) {
      for_each_pair(size, [&](int pair, int column) {
        words[pair] = *reinterpret_cast<const uint32_t*>(from + column);
      });
    } else if (from) {
      for_each_pair(size, [&](int pair, int column) {
        words[pair] = from[column * stride].bits | uint32_t{from[(column + 1) * stride].bits} << 16;
      });
    }
    const float factor = narrow(words);
#pragma unroll
    for (int pair = 0; pair < kSize / 8; ++pair) {
      const int step = pair / 2;
      (step < kHeldSteps ? queries_[step] : shelved(step)).words[pair % 2 * 2 + half] = words[pair];
    }
    return factor;
  }

  SUREKERN_DEVICE void find_scores(Scores& scores, Tile& tile) const {
    scores.clear();
#pragma unroll
    for (int column = 0; column < Tiles::kRowBytes / 2; column += 16) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t words[4];
        load_right_transposed(words, tile, key, column);
        if constexpr (kIsFloat8) {
#pragma unroll
          for (int step = 0; step < 2; ++step) {
            const uint32_t first = words[step], second = words[2 + step];
            const uint32_t keys[] = {widen_float8_pair(first), widen_float8_pair(first >> 16),
                                     widen_float8_pair(second), widen_float8_pair(second >> 16)};
            add_product<Operand>(scores.values + key / 2, queries(column / 8 + step).words, keys);
          }
        } else {
          add_product<Operand>(scores.values + key / 2, queries(column / 16).words, words);
        }
      }
    }
  }

  static SUREKERN_DEVICE void add_values(Outputs& outputs, const Weights& weights, Tile& tile) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int column = 0; column < Tiles::kRowBytes / 2; column += 16) {
        uint32_t words[4];
        load_right(words, tile, key, column);
        if constexpr (kIsFloat8) {
#pragma unroll
          for (int step = 0; step < 2; ++step) {
            // A word is two columns of two keys. The product's first eight gets the even columns, and its
            // second the odd.
            const uint32_t low = __byte_perm(words[2 * step], 0, 0x3120),
                           high = __byte_perm(words[2 * step + 1], 0, 0x3120);
            const uint32_t values[] = {widen_float8_pair(low), widen_float8_pair(high),
                                       widen_float8_pair(low >> 16), widen_float8_pair(high >> 16)};
            add_product<Operand>(outputs.values + column + 8 * step, weights.words + key / 4, values);
          }
        } else {
          add_product<Operand>(outputs.values + column / 2, weights.words + key / 4, words);
        }
      }
    }
  }

  /// Calls `visit(column, first, second)` with each of the thread's pairs of neighbouring outputs in one row.
  template <class Visit>
  static SUREKERN_DEVICE void for_each_output(const Outputs& outputs, int half, int size, Visit visit) {
    for_each_pair(size, [&](int pair, int column) {
      const int i = 2 * half + (kIsFloat8 ? pair / 2 * 8 + pair % 2 : 4 * pair);
      visit(column, outputs.values[i], outputs.values[i + (kIsFloat8 ? 4 : 1)]);
    });
  }

 private:
  /// The thread's share of 16 columns of the queries.
  using QueryStep = Pack<Operand, 8>;
  static constexpr int kHeldSteps = Tiles::kHeldSteps;

  static SUREKERN_DEVICE QueryStep& shelved(int step) {
    __shared__ QueryStep shelf[greater(Tiles::kShelvedSteps, 1)][kDecodingThreads];
    return shelf[step - kHeldSteps][threadIdx.x];
  }
  SUREKERN_DEVICE QueryStep queries(int step) const {
    return step < kHeldSteps ? queries_[step] : shelved(step);
  }

  /// The thread has two pairs of columns in each 16.
  template <class Visit>
  static SUREKERN_DEVICE void for_each_pair(int size, Visit visit) {
    const int own = threadIdx.x % 4 * (kIsFloat8 ? 4 : 2);
#pragma unroll
    for (int pair = 0; pair < kSize / 8; ++pair) {
      const int column = kIsFloat8 ? pair / 2 * 16 + pair % 2 * 2 : 8 * pair;
      if (!Tiles::kOptions || column < size) visit(pair, own + column);
    }
  }

  /// From bfloat16 to float16, after a power of two has brought the row's largest element near 2^14.
  static SUREKERN_DEVICE float narrow(uint32_t (&words)[kSize / 8]) {
    if constexpr (std::is_same_v<T, Operand>) {
      return 1;
    } else {
      const auto pair_at = [&](int pair) { return Pack<T, 2>{{words[pair]}}; };
      float largest = 0x1p-100f;
#pragma unroll
      for (int pair = 0; pair < kSize / 8; ++pair)
        largest = fmaxf(largest, fmaxf(fabsf(pair_at(pair)[0]), fabsf(pair_at(pair)[1])));
      const uint32_t exponent = (__float_as_uint(warp_max(largest, 4)) & 0x7f800000) - (14 << 23);
      const float shrink = __uint_as_float(0x7f000000 - exponent);
#pragma unroll
      for (int pair = 0; pair < kSize / 8; ++pair)
        words[pair] = pack_pair<Float16>(pair_at(pair)[0] * shrink, pair_at(pair)[1] * shrink);
      return __uint_as_float(exponent);
    }
  }

  QueryStep queries_[kHeldSteps];
};

}  // namespace surekern::detail::fmha
