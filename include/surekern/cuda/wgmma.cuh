// Hopper's warpgroup matrix products (sm_90a), on the tiles of tma.cuh.
#pragma once

#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/tma.cuh"

namespace surekern::detail {

/// One thread's share of a 64 x kColumns matrix of floats: two rows, 8 apart, and in each group of 8 columns
/// two neighbours. Warp w has rows 16w to 16w + 15, and four neighbouring lanes share a row.
template <int kColumns>
struct Accumulator {
  static constexpr int kCount = kColumns / 2;
  float values[kCount];

  /// Which of the thread's two rows a value is in.
  static __host__ __device__ constexpr int half_of(int value) { return value / 2 % 2; }
  /// A value's column, less that of the thread's first.
  static __host__ __device__ constexpr int column_of(int value) { return value / 4 * 8 + value % 2; }
  static SUREKERN_DEVICE int first_column() { return threadIdx.x % 4 * 2; }
  static SUREKERN_DEVICE int row(int half) {
    return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }

  /// Keeps the compiler from moving accesses across this point, into the flight of a product.
  SUREKERN_DEVICE void pin() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }
};

/// An accumulator rounded to 16 bits, which is also the layout of a left operand in registers.
template <class T, int kColumns>
using Operand16 = Pack<T, kColumns / 2>;

template <class T, int kCount>
SUREKERN_DEVICE void pin(Pack<T, kCount>& operand) {
#pragma unroll
  for (uint32_t& word : operand.words) asm volatile("" : "+r"(word)::"memory");
}

/// Writes this warp's 16 rows of a rounded accumulator into a tile, from `first_row` on.
template <class T, int kRows, int kColumns>
SUREKERN_DEVICE void store_rows(Tile<kRows, kColumns>& tile, int first_row,
                                const Operand16<T, kColumns>& rows) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int chunk = 0; chunk < kColumns / 8; chunk += 2) {
    const uint32_t* words = rows.words + 2 * chunk;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(&tile.chunk(first_row + lane % 16, chunk + lane / 16))),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

/// Until at most `kPending` of this warpgroup's latest products are in flight.
template <int kPending>
SUREKERN_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

namespace wgmma {

/// The low word of a matrix descriptor: the address, and the distance between panels, both in 16 bytes.
SUREKERN_DEVICE uint32_t describe(uint32_t address, int panel_bytes) {
  return (address & 0x3ffff) >> 4 | uint32_t(panel_bytes >> 4) << 16;
}

/// The high word says: 1024 bytes from one group of eight rows to the next, and the 128-byte swizzle.
SUREKERN_DEVICE uint64_t descriptor(uint32_t low, int offset_bytes) {
  return uint64_t{0x40000040} << 32 | (low + (offset_bytes >> 4));
}

SUREKERN_DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SUREKERN_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// PTX wants every register of an accumulator spelled out.
// clang-format off
#define SUREKERN_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUREKERN_16(d, i) SUREKERN_4(d, i), SUREKERN_4(d, i + 4), SUREKERN_4(d, i + 8), SUREKERN_4(d, i + 12)
#define SUREKERN_32(d, i) SUREKERN_16(d, i), SUREKERN_16(d, i + 16)
#define SUREKERN_LOW_32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUREKERN_HIGH_32 \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUREKERN_WGMMA(shape, operands, ...)                                                       \
  if constexpr (std::is_same_v<T, Float16>) {                                                      \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__);    \
  } else {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__);  \
  }

/// d = a * b^T, plus d if `kAdds`, over 16 columns of both.
template <class T, bool kAdds>
SUREKERN_DEVICE void shared_by_rows(float (&d)[64], uint64_t a, uint64_t b) {
  SUREKERN_WGMMA("m64n128k16", "{" SUREKERN_LOW_32 "," SUREKERN_HIGH_32 "}, %64, %65, %66, 1, 1, 0, 0;",
                 SUREKERN_32(d, 0), SUREKERN_32(d, 32) : "l"(a), "l"(b), "n"(int(kAdds)))
}

/// d += a * b, over 16 columns of a.
template <class T>
SUREKERN_DEVICE void registers_by_columns(float (&d)[32], const uint32_t* a, uint64_t b) {
  SUREKERN_WGMMA("m64n64k16", "{" SUREKERN_LOW_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;",
                 SUREKERN_32(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

template <class T>
SUREKERN_DEVICE void registers_by_columns(float (&d)[64], const uint32_t* a, uint64_t b) {
  SUREKERN_WGMMA("m64n128k16", "{" SUREKERN_LOW_32 "," SUREKERN_HIGH_32 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;",
                 SUREKERN_32(d, 0), SUREKERN_32(d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}
// clang-format on

#undef SUREKERN_WGMMA
#undef SUREKERN_HIGH_32
#undef SUREKERN_LOW_32
#undef SUREKERN_32
#undef SUREKERN_16
#undef SUREKERN_4

}  // namespace wgmma

/// Starts product = left[first_row, first_row + 64) * right^T.
template <class T, int kLeftRows, int kRightRows, int kDepth>
SUREKERN_DEVICE void start_product_transposed(Accumulator<kRightRows>& product,
                                              const Tile<kLeftRows, kDepth>& left, int first_row,
                                              const Tile<kRightRows, kDepth>& right) {
  const uint32_t left_low = wgmma::describe(shared_address(&left) + first_row * 128, 16);
  const uint32_t right_low = wgmma::describe(shared_address(&right), 16);
  wgmma::begin();
  wgmma::shared_by_rows<T, false>(product.values, wgmma::descriptor(left_low, 0),
                                  wgmma::descriptor(right_low, 0));
#pragma unroll
  for (int column = 16; column < kDepth; column += 16) {
    const int panel = column / kPanelColumns, in_row = column % kPanelColumns * 2;
    wgmma::shared_by_rows<T, true>(product.values,
                                   wgmma::descriptor(left_low, panel * left.kPanelBytes + in_row),
                                   wgmma::descriptor(right_low, panel * right.kPanelBytes + in_row));
  }
  wgmma::commit();
}

/// Starts sum += left * right.
template <class T, int kDepth, int kColumns>
SUREKERN_DEVICE void start_adding_product(Accumulator<kColumns>& sum, Operand16<T, kDepth>& left,
                                          const Tile<kDepth, kColumns>& right) {
  const uint32_t right_low = wgmma::describe(shared_address(&right), right.kPanelBytes);
  pin(left);
  sum.pin();
  wgmma::begin();
#pragma unroll
  for (int row = 0; row < kDepth; row += 16) {
    wgmma::registers_by_columns<T>(sum.values, left.words + row / 4, wgmma::descriptor(right_low, row * 128));
  }
  wgmma::commit();
}

}  // namespace surekern::detail
