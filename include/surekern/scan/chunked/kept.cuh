// How the chunked kernel leaves its trail, in the order in which the tensor cores read it again.
//
// Everything is bfloat16, for float32's range. Where that is too coarse, a number is the sum of two.
#pragma once

#include "surekern/scan/chunked/chunk.cuh"

namespace surekern::detail::scan {

using Coarse = Fragment<BFloat16>;
using Fine = FineFragment<BFloat16>;

/// At least as precise as T.
template <class T>
using Like = std::conditional_t<std::is_same_v<T, BFloat16>, Coarse, Fine>;

SUREKERN_DEVICE void add_outer(float* sums, const Coarse& first, const Fine& second) {
  add_outer(sums, first, second.low);
  add_outer(sums, first, second.high);
}

/// Of a state's 16 channels. Each 16 entries are four 8 x 8 matrices, as ldmatrix takes them.
template <class T, int kEntries>
struct alignas(16) KeptSlice {
  static constexpr int kTerms = sizeof(Like<T>) / sizeof(Coarse), kChunksEach = 2 * kEntries;
  uint32_t words[kTerms][kEntries / 16][4][32];

  /// From an accumulator of (channel, entry).
  SUREKERN_DEVICE void store(const float* values) {
    uint32_t* const own = computed_here(&words[0][0][0][fresh_thread_number() % 32]);
#pragma unroll
    for (int block = 0; block < kEntries / 16; ++block) {
      const Fine fine = Fine::of(values + 8 * block);
#pragma unroll
      for (int i = 0; i < 4 * kTerms; ++i)
        own[32 * (i / 4 * kEntries / 4 + 4 * block + i % 4)] = (i < 4 ? fine.high : fine.low).elements.words[i % 4];
    }
  }

  /// From shared memory, as (entry, channel).
  SUREKERN_DEVICE Like<T> load_transposed(int entry) const {
    const auto term = [&](int number) -> Coarse {
      uint32_t loaded[4];
      load_matrices<true>(loaded, shared_address(words[number][entry / 16]) + threadIdx.x % 32 * 16);
      return {{{loaded[0], loaded[2], loaded[1], loaded[3]}}};
    };
    if constexpr (kTerms == 1) {
      return term(0);
    } else {
      return {term(0), term(1)};
    }
  }

  /// The dot product of eight numbers with the other's. Both are in shared memory.
  SUREKERN_DEVICE float dot(const KeptSlice& other, int chunk) const {
    const Block products = eight(chunk) * other.eight(chunk);
    return sum_in_pairs<8>([&](int i) { return products.values[i]; });
  }

 private:
  SUREKERN_DEVICE Block eight(int chunk) const {
    const auto term = [&](int number) {
      return bit_cast<Pack<BFloat16, 8>>(reinterpret_cast<const uint4*>(words[number])[chunk]);
    };
    const auto high = term(0), low = term(kTerms - 1);
    return block_of([&](int i) { return kTerms == 1 ? high[i] : high[i] + low[i]; });
  }
};

/// From (t, channel). A lane's four channels of a row are one access. Its second row is `apart` rows on.
SUREKERN_DEVICE void store_kept_rows(const Block& values, KeptRow* first, int apart, bool has_first,
                                     bool has_second) {
  const Fine fine = Fine::of(values.values);
  const uint32_t *high = fine.high.elements.words, *low = fine.low.elements.words;
  float* const own = reinterpret_cast<float*>(first) + fresh_thread_number() % 4 * 4;
  Pack<float, 4>{{high[0], high[2], low[0], low[2]}}.store_if(has_first, own);
  Pack<float, 4>{{high[1], high[3], low[1], low[3]}}.store_if(has_second, own + 16 * apart);
}

/// 16 rows in shared memory, as (t, channel).
SUREKERN_DEVICE Fine load_kept_rows(const KeptRow* first) {
  const uint32_t own = shared_address(first) + threadIdx.x % 32 * 16;
  const uint4 upper = load_shared(own), lower = load_shared(own + 8 * sizeof(KeptRow));
  return {{{{upper.x, lower.x, upper.y, lower.y}}}, {{{upper.z, lower.z, upper.w, lower.w}}}};
}

}  // namespace surekern::detail::scan
