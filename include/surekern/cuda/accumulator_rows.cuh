// Storing a row of a warp's accumulator to global memory.
#pragma once

#include "surekern/cuda/mma.cuh"
#include "surekern/cuda/warp.cuh"

namespace surekern::detail {

/// Without a branch, which would keep one store's shuffle from overlapping the next one's.
SUREKERN_DEVICE void store_if(bool condition, void* to, uint32_t low, uint32_t high) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v2.b32 [%1], {%2, %3};\n}" ::"r"(int(condition)),
      "l"(to), "r"(low), "r"(high)
      : "memory");
}

/// `word(n)` is the thread's two 16-bit columns of the row's n-th eight. Lanes swap words with a neighbour,
/// so that the four of a row write one whole 32-byte sector.
template <int kColumns, class T, class Word>
SUREKERN_DEVICE void store_row_wide(T* to, int columns, Word word) {
  const bool is_odd = threadIdx.x % 2;
  const int own = (is_odd ? 8 : 0) + threadIdx.x % 4 / 2 * 4;
  to += own;
  columns -= own;
  asm("" : "+l"(to), "+r"(columns));  // or the compiler computes each address afresh
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    const uint32_t low = word(column / 8), high = word(column / 8 + 1);
    const uint32_t other = __shfl_xor_sync(kWholeWarp, is_odd ? low : high, 1);
    store_if(column < columns, to + column, is_odd ? other : low, is_odd ? high : other);
  }
}

template <int kColumns, class T, class Word>
SUREKERN_DEVICE void store_row_narrow(T* to, int64_t stride, int columns, Word word) {
  const int own = Accumulator<kColumns>::first_column();
  to += own * stride;
#pragma unroll
  for (int column = 0; column < kColumns; column += 8, to += 8 * stride) {
    const uint32_t pair = word(column / 8);
    if (column < columns - own) to[0].bits = uint16_t(pair);
    if (column + 1 < columns - own) to[stride].bits = uint16_t(pair >> 16);
  }
}

/// `value(n, i)` is the thread's i-th column of the row's n-th eight.
template <int kColumns, class Value>
SUREKERN_DEVICE void store_row_of_floats(float* to, int64_t stride, bool has_pairs, int columns,
                                         Value value) {
  const int own = Accumulator<kColumns>::first_column();
  to += own * stride;
  columns -= own;
  asm("" : "+l"(to), "+r"(columns));
  if (has_pairs) {
#pragma unroll
    for (int eight = 0; eight < kColumns / 8; ++eight)
      store_if(8 * eight < columns, to + 8 * eight, __float_as_uint(value(eight, 0)),
               __float_as_uint(value(eight, 1)));
    return;
  }
#pragma unroll
  for (int eight = 0; eight < kColumns / 8; ++eight, to += 8 * stride) {
    if (8 * eight < columns) to[0] = value(eight, 0);
    if (8 * eight + 1 < columns) to[stride] = value(eight, 1);
  }
}

}  // namespace surekern::detail
