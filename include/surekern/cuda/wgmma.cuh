// Hopper's warpgroup matrix products (sm_90a). Warp w of the four has rows 16w to 16w + 15.
#pragma once

#include "surekern/cuda/mma.cuh"
#include "surekern/cuda/tile.cuh"

namespace surekern::detail {

/// Keeps the compiler from moving accesses across this point, into the flight of a product.
template <int kColumns>
SUREKERN_DEVICE void pin(Accumulator<kColumns>& accumulator) {
#pragma unroll
  for (int i = 0; i < accumulator.kCount; ++i) asm volatile("" : "+f"(accumulator.values[i])::"memory");
}

template <class T, int kCount>
SUREKERN_DEVICE void pin(Pack<T, kCount>& operand) {
#pragma unroll
  for (int i = 0; i < operand.kWords; ++i) asm volatile("" : "+r"(operand.words[i])::"memory");
}

/// Until at most `kPending` of this warpgroup's latest products are in flight.
template <int kPending>
SUREKERN_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

namespace wgmma {

/// The low word of a matrix descriptor: the address, and the distance between panels, both in 16 bytes.
SUREKERN_DEVICE uint32_t describe(const void* tile, int panel_bytes) {
  return (shared_address(tile) & 0x3ffff) >> 4 | uint32_t(panel_bytes >> 4) << 16;
}

/// The high word says: 1024 bytes from one group of eight rows to the next, and the 128-byte swizzle.
SUREKERN_DEVICE uint64_t descriptor(uint32_t low, int offset_bytes) {
  return uint64_t{0x40000040} << 32 | (low + (offset_bytes >> 4));
}

/// For 8 x 8 matrices of 128 bytes each, without a swizzle. The next one along the depth of a product is
/// `deeper_bytes` on, and the next one along its width `wider_bytes`.
SUREKERN_DEVICE uint64_t plain_descriptor(const void* first, int deeper_bytes, int wider_bytes) {
  return uint64_t(wider_bytes >> 4) << 32 | describe(first, deeper_bytes);
}

/// For the 16 columns of a tile from `column` on.
template <class Tile>
SUREKERN_DEVICE uint64_t columns_of(const Tile& tile, int column) {
  return descriptor(describe(&tile, 16),
                    column / kPanelColumns * Tile::kPanelBytes + column % kPanelColumns * 2);
}

/// For the 16 rows from `row` on.
template <class Tile>
SUREKERN_DEVICE uint64_t rows_of(const Tile& tile, int row) {
  return descriptor(describe(&tile, Tile::kPanelBytes), row * 128);
}

SUREKERN_DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SUREKERN_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// PTX wants every register of an accumulator spelled out, so each width is its own pair of functions:
// with `a` in shared memory, and with `a` in four registers. In the first, `b` is stored transposed, or with
// `kFlips` `a` is. In the second, `kFlips` says that `b` is.
// Each starts d = a * b, plus d if `adds`, over a depth of 16.
// clang-format off
#define SUREKERN_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUREKERN_8(i) SUREKERN_4(i), SUREKERN_4(i + 4)
#define SUREKERN_16(i) SUREKERN_8(i), SUREKERN_8(i + 8)
#define SUREKERN_32(i) SUREKERN_16(i), SUREKERN_16(i + 16)
#define SUREKERN_64(i) SUREKERN_32(i), SUREKERN_32(i + 32)
#define SUREKERN_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define SUREKERN_TO_30 SUREKERN_TEN() "," SUREKERN_TEN(1) "," SUREKERN_TEN(2)
#define SUREKERN_TO_40 SUREKERN_TO_30 "," SUREKERN_TEN(3)
#define SUREKERN_TO_60 SUREKERN_TO_40 "," SUREKERN_TEN(4) "," SUREKERN_TEN(5)
#define SUREKERN_TO_90 SUREKERN_TO_60 "," SUREKERN_TEN(6) "," SUREKERN_TEN(7) "," SUREKERN_TEN(8)
#define SUREKERN_TO_120 SUREKERN_TO_90 "," SUREKERN_TEN(9) "," SUREKERN_TEN(10) "," SUREKERN_TEN(11)
#define SUREKERN_WGMMA_OF(types, width, adds, operands, ...)                                  \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, %" #adds ", 0;\n"                      \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." types " " operands ";\n}" : __VA_ARGS__)
#define SUREKERN_WGMMA(...)                                                                   \
  if constexpr (std::is_same_v<T, Float16>) {                                                 \
    SUREKERN_WGMMA_OF("f16.f16", __VA_ARGS__);                                                \
  } else {                                                                                    \
    SUREKERN_WGMMA_OF("bf16.bf16", __VA_ARGS__);                                              \
  }
#define SUREKERN_WIDTH(width, names, n0, n1, n2, n3, n4, n5, n6, ...)                         \
  template <class T, bool kFlips = false>                                                     \
  SUREKERN_DEVICE void multiply(float (&d)[width / 2], uint64_t a, uint64_t b, bool adds) {   \
    SUREKERN_WGMMA(width, n2, "{" names "}, %" #n0 ", %" #n1 ", adds, 1, 1, %" #n3 ", %" #n3, \
                   __VA_ARGS__ : "l"(a), "l"(b), "r"(int(adds)), "n"(int(kFlips)))            \
  }                                                                                           \
  template <class T, bool kFlips = false>                                                     \
  SUREKERN_DEVICE void multiply(float (&d)[width / 2], const uint32_t* a, uint64_t b, bool adds) {             \
    SUREKERN_WGMMA(width, n5, "{" names "}, {%" #n0 ",%" #n1 ",%" #n2 ",%" #n3 "}, %" #n4 ", adds, 1, 1, %" #n6, \
                   __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)), "n"(int(!kFlips))) \
  }

SUREKERN_WIDTH(32, SUREKERN_TEN() ",%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, 21, 22, SUREKERN_16(0))
SUREKERN_WIDTH(48, SUREKERN_TEN() "," SUREKERN_TEN(1) ",%20,%21,%22,%23", 24, 25, 26, 27, 28, 29, 30, SUREKERN_16(0), SUREKERN_8(16))
SUREKERN_WIDTH(64, SUREKERN_TO_30 ",%30,%31", 32, 33, 34, 35, 36, 37, 38, SUREKERN_32(0))
SUREKERN_WIDTH(80, SUREKERN_TO_40, 40, 41, 42, 43, 44, 45, 46, SUREKERN_32(0), SUREKERN_8(32))
SUREKERN_WIDTH(96, SUREKERN_TO_40 ",%40,%41,%42,%43,%44,%45,%46,%47", 48, 49, 50, 51, 52, 53, 54,
               SUREKERN_32(0), SUREKERN_16(32))
SUREKERN_WIDTH(128, SUREKERN_TO_60 ",%60,%61,%62,%63", 64, 65, 66, 67, 68, 69, 70, SUREKERN_64(0))
SUREKERN_WIDTH(192, SUREKERN_TO_90 ",%90,%91,%92,%93,%94,%95", 96, 97, 98, 99, 100, 101, 102,
               SUREKERN_64(0), SUREKERN_32(64))
SUREKERN_WIDTH(256, SUREKERN_TO_120 ",%120,%121,%122,%123,%124,%125,%126,%127", 128, 129, 130, 131, 132, 133, 134,
               SUREKERN_64(0), SUREKERN_64(64))
// clang-format on

#undef SUREKERN_WIDTH
#undef SUREKERN_WGMMA
#undef SUREKERN_WGMMA_OF
#undef SUREKERN_TO_120
#undef SUREKERN_TO_90
#undef SUREKERN_TO_60
#undef SUREKERN_TO_40
#undef SUREKERN_TO_30
#undef SUREKERN_TEN
#undef SUREKERN_64
#undef SUREKERN_32
#undef SUREKERN_16
#undef SUREKERN_8
#undef SUREKERN_4

}  // namespace wgmma

inline constexpr int kFewestPanels = 4;

/// Starts product = left * right^T, over their first `panels`. Each past `kFewestPanels` counts as a product
/// of its own.
template <class T, int kRightRows, int kDepth>
SUREKERN_DEVICE void start_product_transposed(Accumulator<kRightRows>& product,
                                              const SwizzledTile<64, kDepth>& left,
                                              const SwizzledTile<kRightRows, kDepth>& right,
                                              int panels = ceil_div(kDepth, kPanelColumns)) {
  wgmma::begin();
#pragma unroll
  for (int column = 0; column < kDepth; column += 16) {
    if (column >= kFewestPanels * kPanelColumns && column % kPanelColumns == 0) {
      wgmma::commit();
      if (column / kPanelColumns >= panels) return;
      wgmma::begin();
    }
    wgmma::multiply<T>(product.values, wgmma::columns_of(left, column), wgmma::columns_of(right, column),
                       column > 0);
  }
  wgmma::commit();
}

/// Starts sum = left^T * right, plus the old sum if `adds`.
template <class T, int kDepth>
SUREKERN_DEVICE void start_transposed_product(Accumulator<64>& sum, const SwizzledTile<kDepth, 64>& left,
                                              const SwizzledTile<kDepth, 64>& right, bool adds) {
  wgmma::begin();
#pragma unroll
  for (int row = 0; row < kDepth; row += 16)
    wgmma::multiply<T, true>(sum.values, wgmma::rows_of(left, row), wgmma::rows_of(right, row),
                             adds || row > 0);
  wgmma::commit();
}

/// Starts sum = left * right, plus the old sum if `adds`.
template <class T, int kDepth, int kColumns>
SUREKERN_DEVICE void start_product(Accumulator<kColumns>& sum, Operand16<T, kDepth>& left,
                                   const SwizzledTile<kDepth, kColumns>& right, bool adds) {
  pin(left);
  pin(sum);
  wgmma::begin();
#pragma unroll
  for (int row = 0; row < kDepth; row += 16) {
    wgmma::multiply<T>(sum.values, left.words + row / 4, wgmma::rows_of(right, row), adds || row > 0);
  }
  wgmma::commit();
}

}  // namespace surekern::detail
