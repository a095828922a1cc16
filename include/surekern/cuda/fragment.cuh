// Operands of 16 x 16 for products of computed values, which need float32's range.
//
// Beside bfloat16 inputs they are bfloat16. Beside float16 inputs they are TF32, which is as precise. A
// thread has the elements of an `Accumulator<16>`, in that order.
#pragma once

#include "surekern/cuda/mma.cuh"

namespace surekern::detail {

template <class T>
struct Fragment {
  static constexpr bool kIsTf32 = std::is_same_v<T, Float16>;
  Pack<std::conditional_t<kIsTf32, float, T>, 8> elements;

  static SUREKERN_DEVICE Fragment of(const float* values) {
    return {decltype(elements)::of([&](int i) { return kIsTf32 ? round_to_tf32(values[i]) : values[i]; })};
  }

  /// 16 x 16 of a tile, from `row` and `column` on.
  template <class Tile>
  static SUREKERN_DEVICE Fragment load(Tile& tile, int row, int column) {
    Pack<T, 8> loaded;
    load_left(loaded.words, tile, 0, row, column);
    return exactly(loaded);
  }

  /// The same, with its registers in the order that the second operand of `add_outer` needs.
  template <class Tile>
  static SUREKERN_DEVICE Fragment load_second(Tile& tile, int row, int column) {
    uint32_t words[4];
    load_right_transposed(words, tile, row, column);
    return exactly({{words[0], words[2], words[1], words[3]}});
  }

  template <class Tile>
  static SUREKERN_DEVICE Fragment load_transposed(Tile& tile, int row, int column) {
    uint32_t words[4];
    load_right(words, tile, row, column);
    return exactly({{words[0], words[2], words[1], words[3]}});
  }

  SUREKERN_DEVICE float operator[](int index) const { return elements[index]; }

 private:
  static SUREKERN_DEVICE Fragment exactly(const Pack<T, 8>& loaded) {
    if constexpr (kIsTf32) {
      return {Pack<float, 8>::of([&](int i) { return loaded[i]; })};
    } else {
      return {loaded};
    }
  }
};

/// With twice the precision, as a sum.
template <class T>
struct FineFragment {
  Fragment<T> high, low;

  static SUREKERN_DEVICE FineFragment of(const float* values) {
    const auto high = Fragment<T>::of(values);
    float rest[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) rest[i] = values[i] - high[i];
    return {high, Fragment<T>::of(rest)};
  }
};

/// sums += first * second^T
template <class T>
SUREKERN_DEVICE void add_outer(float* sums, const Fragment<T>& first, const Fragment<T>& second) {
  const uint32_t *a = first.elements.words, *b = second.elements.words;
  if constexpr (Fragment<T>::kIsTf32) {
    // The instruction numbers a thread's columns otherwise, but alike in both operands.
#pragma unroll
    for (int eight = 0; eight < 2; ++eight, a += 4, b += 4) {
      const uint32_t left[] = {a[0], a[2], a[1], a[3]};
      add_tf32_product(sums, left, b);
    }
  } else {
    const uint32_t right[] = {b[0], b[2], b[1], b[3]};
    add_product<T>(sums, a, right);
  }
}

template <class T>
SUREKERN_DEVICE void add_outer(float* sums, const FineFragment<T>& first, const Fragment<T>& second) {
  add_outer(sums, first.low, second);
  add_outer(sums, first.high, second);
}

template <class T>
SUREKERN_DEVICE void add_outer(float* sums, const FineFragment<T>& first, const FineFragment<T>& second) {
  add_outer(sums, first.high, second.low);
  add_outer(sums, first, second.high);
}

/// In shared memory, for other warps. Each lane reads what the same lane wrote.
template <class Operand>
class SharedFragment {
 public:
  SUREKERN_DEVICE void store(const float (&values)[8]) {
    Words words;
    if constexpr (kKeepsFloats) {
      words = bit_cast<Words>(values);
    } else {
      words = bit_cast<Words>(Operand::of(values));
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) lanes_[chunk][threadIdx.x % 32] = words.chunks[chunk];
  }

  SUREKERN_DEVICE Operand load() const {
    Words words;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) words.chunks[chunk] = lanes_[chunk][threadIdx.x % 32];
    if constexpr (kKeepsFloats) {
      return Operand::of(bit_cast<Accumulator<16>>(words).values);
    } else {
      return bit_cast<Operand>(words);
    }
  }

 private:
  static constexpr bool kKeepsFloats = sizeof(Operand) > 8 * sizeof(float);
  static constexpr int kChunks = kKeepsFloats ? 2 : sizeof(Operand) / 16;
  struct Words {
    uint4 chunks[kChunks];
  };

  uint4 lanes_[kChunks][32];
};

}  // namespace surekern::detail
