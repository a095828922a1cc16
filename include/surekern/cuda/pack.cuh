// Wide loads and stores: a few neighbouring elements, kept in registers as they lie in memory.
#pragma once

#include <cuda_runtime.h>

#include "surekern/core/convert.h"

namespace surekern::detail {

/// Two 16-bit elements in one word, by one instruction.
template <class T>
SUREKERN_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

/// Indices must be constants after unrolling, or the pack moves to local memory.
template <class T, int kCount>
struct Pack {
  static constexpr int kBytes = kCount * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;
  uint32_t words[kWords];

  /// `from` is aligned to the pack's size, or to 16 bytes if that is less.
  static SUREKERN_DEVICE Pack load(const T* from) {
    Pack pack;
    if constexpr (kBytes == 2) {
      pack.words[0] = from->bits;
    } else {
#pragma unroll
      for (int access = 0; access < kAccesses; ++access) {
        const Access loaded = reinterpret_cast<const Access*>(from)[access];
        __builtin_memcpy(pack.words + 4 * access, &loaded, sizeof loaded);
      }
    }
    return pack;
  }

  /// To global memory.
  SUREKERN_DEVICE void store(T* to) const {
    if constexpr (kBytes == 2) {
      to->bits = uint16_t(words[0]);
    } else {
#pragma unroll
      for (int access = 0; access < kAccesses; ++access) {
        Access stored;
        __builtin_memcpy(&stored, words + 4 * access, sizeof stored);
        __stwb(reinterpret_cast<Access*>(to) + access, stored);  // a plain assignment may be split into words
      }
    }
  }

  /// Rounds `value(0)`, `value(1)`, ... to T.
  template <class Value>
  static SUREKERN_DEVICE Pack of(Value value) {
    Pack pack;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if constexpr (sizeof(T) == 4) {
        pack.words[word] = __float_as_uint(value(word));
      } else {
        const float low = value(2 * word);
        pack.words[word] = pack_pair<T>(low, kCount > 1 ? value(2 * word + 1) : 0.0f);
      }
    }
    return pack;
  }

  static SUREKERN_DEVICE Pack filled(float value) {
    return of([value](int) { return value; });
  }

  SUREKERN_DEVICE T element(int index) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[index]);
    } else {
      return T{uint16_t(words[index / 2] >> index % 2 * 16)};
    }
  }

  SUREKERN_DEVICE float operator[](int index) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(index % 2 ? words[index / 2] & 0xffff0000 : words[index / 2] << 16);
    } else {
      return to_float(element(index));
    }
  }

 private:
  using Access = std::conditional_t<kBytes >= 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t>>;
  static constexpr int kAccesses = kBytes / sizeof(Access);
};

/// The elements in the widest access.
template <class T>
inline constexpr int kChunk = 16 / sizeof(T);

}  // namespace surekern::detail
