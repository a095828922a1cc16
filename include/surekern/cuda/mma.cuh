// A warp's share of a matrix on the tensor cores, and the products that every GPU from sm_80 on has.
#pragma once

#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/shared.cuh"

namespace surekern::detail {

/// One thread's share of a warp's 16 x kColumns floats: two rows, 8 apart, and in each group of 8 columns two
/// neighbours. Four neighbouring lanes share a row. mma.sync and wgmma both use this layout.
template <int kColumnCount>
struct Accumulator {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kCount = kColumns / 2;
  float values[kCount];

  /// Which of the thread's two rows a value is in.
  static __host__ __device__ constexpr int half_of(int value) { return value / 2 % 2; }
  /// A value's column, less that of the thread's first.
  static __host__ __device__ constexpr int column_of(int value) { return value / 4 * 8 + value % 2; }
  static SUREKERN_DEVICE int first_column() { return threadIdx.x % 4 * 2; }
  static SUREKERN_DEVICE int row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }

  /// Loops over `values` go by index: `= {}` and range loops may stay rolled, which moves them to memory.
  SUREKERN_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = 0;
  }
};

/// An accumulator rounded to 16 bits, which is also the layout of a left operand in registers.
template <class T, int kColumns>
using Operand16 = Pack<T, kColumns / 2>;

/// Four 8 x 8 matrices, whose rows the lanes name in order, as a word of each.
template <bool kTransposes>
SUREKERN_DEVICE void load_matrices(uint32_t* words, uint32_t row_address) {
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row_address)
                 : "memory");
  }
}

/// A left operand: 16 x 16 of a tile, `row` rows below the warp's own first.
template <class Tile>
SUREKERN_DEVICE void load_left(uint32_t* words, Tile& tile, int own_row, int row, int column) {
  const int lane = threadIdx.x % 32;
  load_matrices<false>(words, tile.place(own_row + lane % 16, lane / 16).plus(row, column / 8));
}

/// On Hopper, the reverse: a warp's 16 rows into a tile, from `own_row` on.
template <class T, int kCount, class Tile>
SUREKERN_DEVICE void store_left(const Pack<T, kCount>& operand, Tile& tile, int own_row) {
  const int lane = threadIdx.x % 32;
  const auto first = tile.place(own_row + lane % 16, lane / 16);
#pragma unroll
  for (int word = 0; word < operand.kWords; word += 4) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(first.plus(0, word / 2)),
        "r"(operand.words[word]), "r"(operand.words[word + 1]), "r"(operand.words[word + 2]),
        "r"(operand.words[word + 3])
        : "memory");
  }
}

/// A right operand of 16 x 16, from the same place in a tile.
template <class Tile>
SUREKERN_DEVICE void load_right(uint32_t* words, Tile& tile, int row, int column) {
  const int lane = threadIdx.x % 32;
  load_matrices<true>(words, tile.place(lane % 16, lane / 16).plus(row, column / 8));
}

/// A right operand of 16 x 16 that is the transpose of this place in a tile.
template <class Tile>
SUREKERN_DEVICE void load_right_transposed(uint32_t* words, Tile& tile, int row, int column) {
  const int lane = threadIdx.x % 32;
  load_matrices<false>(words, tile.place(lane / 16 * 8 + lane % 8, lane / 8 % 2).plus(row, column / 8));
}

/// sums += left * right, all 16 x 16.
template <class T>
SUREKERN_DEVICE void add_product(float* sums, const uint32_t* left, const uint32_t* right) {
#define SUREKERN_MMA(types)                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9},"                \
      "{%0,%1,%2,%3};"                                             \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
#pragma unroll
  for (int eight = 0; eight < 2; ++eight, sums += 4, right += 2) {
    if constexpr (std::is_same_v<T, Float16>) {
      SUREKERN_MMA("f16.f16");
    } else {
      SUREKERN_MMA("bf16.bf16");
    }
  }
#undef SUREKERN_MMA
}

/// To nearest, by Veltkamp's splitting, in half the instructions of a conversion. NaN from 2^114 on.
SUREKERN_DEVICE float round_to_tf32(float value) {
  return fmaf(value, -0x1p13f, __fmul_rn(value, 0x1p13f + 1));
}

/// sums += left * right, with left 16 x 8 and right 8 x `kColumns`.
template <int kColumns = 16>
SUREKERN_DEVICE void add_tf32_product(float* sums, const uint32_t* left, const uint32_t* right) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 8, sums += 4, right += 2) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
  }
}

}  // namespace surekern::detail
