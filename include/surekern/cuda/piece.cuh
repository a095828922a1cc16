// Streaming through lines of any address, length and stride, a pack at a time, without shared memory.
//
// A line is cut into pieces where its output is aligned, so stores are wide but for the two at its ends. An
// input that is aligned otherwise is loaded as the two packs that cover a piece, and shifted.
#pragma once

#include "surekern/cuda/pack.cuh"

namespace surekern::detail {

/// Elements `first` to `first + kCount` of a line of `length`. Those outside the line are not touched.
template <int kCount, class Index = int64_t>
struct Piece {
  Index first, length;

  /// The first piece of a line whose output starts at `out`.
  static SUREKERN_DEVICE Piece first_of(const void* out, int element_bytes, Index length) {
    const unsigned address = unsigned(reinterpret_cast<uintptr_t>(out));
    return {-Index((address >> (element_bytes / 2)) % kCount), length};
  }

  SUREKERN_DEVICE Piece later(Index pieces) const { return {first + pieces * kCount, length}; }
  SUREKERN_DEVICE bool exists() const { return first < length; }
  SUREKERN_DEVICE bool has(int i) const { return first + i >= 0 && first + i < length; }

  template <bool kAligned, class T>
  SUREKERN_DEVICE void store(const Pack<T, kCount>& values, T* line, int64_t stride) const {
    if (kAligned || (stride == 1 && first >= 0 && first + kCount <= length && skew_of(line) == 0))
      return values.store(line + first);
    T* to = line + first * stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i, to += stride) {
      if (has(i)) *to = values.element(i);
    }
  }

  /// In elements, from the last address at which a pack is aligned.
  template <class T>
  SUREKERN_DEVICE int skew_of(const T* line) const {
    return int(unsigned(reinterpret_cast<uintptr_t>(line + first)) / sizeof(T) % kCount);
  }
};

/// A piece's input. `values` comes apart from the loads, so that several can be in flight.
template <class T, int kCount>
class LoadedPiece {
 public:
  using Values = Pack<T, kCount>;

  LoadedPiece() = default;

  template <class Index>
  SUREKERN_DEVICE LoadedPiece(Piece<kCount, Index> piece, const T* line, int64_t stride)
      : high_{}, skew_(piece.skew_of(line)) {
    const Index begin = piece.first - skew_;
    if (stride == 1 && begin >= 0 && begin + (skew_ ? 2 : 1) * kCount <= piece.length) {
      low_ = Values::load(line + begin);
      if (skew_) high_ = Values::load(line + begin + kCount);
      return;
    }
    const T* from = line + (piece.first - 1) * stride;
    low_ = Values::of_elements([&](int i) { return piece.has(i) ? from[(i + 1) * stride] : T{}; });
    skew_ = 0;
  }

  SUREKERN_DEVICE Values values() const {
    constexpr int kWords = Values::kWords;
    const int bytes = skew_ * int(sizeof(T));
    uint32_t words[2 * kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      words[word] = low_.words[word];
      words[kWords + word] = high_.words[word];
    }
#pragma unroll
    for (int step = kWords / 2; step > 0; step /= 2) {
#pragma unroll
      for (int word = 0; word < kWords + step; ++word)
        words[word] = bytes & 4 * step ? words[word + step] : words[word];
    }
    Values values;
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      values.words[word] =
          sizeof(T) == 4 ? words[word] : __funnelshift_r(words[word], words[word + 1], 8 * bytes);
    return values;
  }

 private:
  Values low_, high_;
  int skew_;
};

/// In place of a LoadedPiece, where every piece is whole, contiguous and aligned.
template <class T, int kCount>
class AlignedPiece {
 public:
  AlignedPiece() = default;

  template <class Index>
  SUREKERN_DEVICE AlignedPiece(Piece<kCount, Index> piece, const T* line, int64_t)
      : values_(Pack<T, kCount>::load(line + piece.first)) {}

  SUREKERN_DEVICE Pack<T, kCount> values() const { return values_; }

 private:
  Pack<T, kCount> values_;
};

template <class T, int kCount, bool kAligned>
using PieceInput = std::conditional_t<kAligned, AlignedPiece<T, kCount>, LoadedPiece<T, kCount>>;

}  // namespace surekern::detail
