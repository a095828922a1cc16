// Widening float8 to the 16-bit elements of a tile.
#pragma once

#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/tile.cuh"

namespace surekern::detail {

/// Eight float8 elements as T, which holds each exactly.
template <class T>
SUREKERN_DEVICE uint4 widen_float8(uint2 bytes) {
  const auto high_half = [](uint32_t word) {  // unlike a shift, this takes no instruction
    uint16_t half;
    asm("{\n.reg .b16 low;\nmov.b32 {low, %0}, %1;\n}" : "=h"(half) : "r"(word));
    return half;
  };
  const Pack<Float16, 8> halves{{widen_float8_pair(bytes.x), widen_float8_pair(high_half(bytes.x)),
                                 widen_float8_pair(bytes.y), widen_float8_pair(high_half(bytes.y))}};
  if constexpr (std::is_same_v<T, Float16>) return bit_cast<uint4>(halves);
  return bit_cast<uint4>(Pack<T, 8>::of([&](int i) { return halves[i]; }));
}

/// A row of float8 that lies in every other panel, as TMA leaves it, becomes T in place. Going from its end,
/// nothing is overwritten before it is read.
template <class T, class Tile>
SUREKERN_DEVICE void widen_row(Tile& tile, int row) {
#pragma unroll 1
  for (int panel = Tile::kPanels - 1; panel >= 0; --panel) {
    const auto from = tile.place(row, panel / 2 * 16 + panel % 2 * 4), to = tile.place(row, 8 * panel);
    uint4 next = load_shared(from.plus(0, 3));
#pragma unroll
    for (int number = 3; number >= 0; --number) {
      const uint4 bytes = next;
      if (number > 0) next = load_shared(from.plus(0, number - 1));
      store_shared(to.plus(0, 2 * number + 1), widen_float8<T>({bytes.z, bytes.w}));
      store_shared(to.plus(0, 2 * number), widen_float8<T>({bytes.x, bytes.y}));
    }
  }
}

}  // namespace surekern::detail
