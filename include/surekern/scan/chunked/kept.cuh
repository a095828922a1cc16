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
        own[32 * (i / 4 * kEntries / 4 + 4 * block + i % 4)] =
            (i < 4 ? fine.high : fine.low).elements.words[i % 4];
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

  SUREKERN_DEVICE const uint4* chunks(int term) const { return reinterpret_cast<const uint4*>(words[term]); }
};

/// 16 columns of a matrix are four strips of eight: the upper parts of their numbers, and then the lower.
/// This stores a warp's 16 rows. `first` is the thread's first, and its second is `down` rows on.
template <class Offset>
SUREKERN_DEVICE void store_strips(const float* values, KeptRow* first, Offset strip_rows, int down,
                                  bool has_first = true, bool has_second = true) {
  const Fine fine = Fine::of(values);
  uint32_t* own = first->words + fresh_thread_number() % 4;
#pragma unroll
  for (int strip = 0; strip < KeptValues::kStrips; ++strip, own += 4 * strip_rows) {
    const uint32_t* const words = (strip < 2 ? fine.high : fine.low).elements.words + strip % 2 * 2;
    if (has_first) own[0] = words[0];
    if (has_second) own[4 * down] = words[1];
  }
}

/// Such strips in shared memory.
template <int kRows>
struct KeptStrips {
  KeptRow rows[KeptValues::kStrips][kRows];

  /// From `row` on. As the second operand of `add_outer`, its registers are best loaded in another order.
  template <bool kIsSecond = false>
  SUREKERN_DEVICE Fine load(int row) const {
    const int lane = threadIdx.x % 32, matrix = lane / 8;
    const KeptRow* const own = &rows[kIsSecond ? matrix % 2 : matrix / 2]
                                    [row + (kIsSecond ? matrix / 2 : matrix % 2) * 8 + lane % 8];
    return {part<false, kIsSecond>(own), part<false, kIsSecond>(own + 2 * kRows)};
  }

  SUREKERN_DEVICE Fine load_transposed(int row) const {
    const int lane = threadIdx.x % 32;
    const KeptRow* const own = &rows[lane / 8 % 2][row + lane / 16 * 8 + lane % 8];
    return {part<true, false>(own), part<true, false>(own + 2 * kRows)};
  }

 private:
  template <bool kTransposes, bool kSwaps>
  static SUREKERN_DEVICE Coarse part(const KeptRow* own) {
    uint32_t words[4];
    load_matrices<kTransposes>(words, shared_address(own));
    return {{{words[0], words[kSwaps ? 2 : 1], words[kSwaps ? 1 : 2], words[3]}}};
  }
};

}  // namespace surekern::detail::scan
