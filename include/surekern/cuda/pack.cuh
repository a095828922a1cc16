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

/// Two float8 elements in the low half of a word.
SUREKERN_DEVICE uint32_t pack_float8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return from_float<Float8>(low).bits | from_float<Float8>(high).bits << 8;
#endif
}

/// From two float8 elements in the low half of a word to two float16, exactly.
SUREKERN_DEVICE uint32_t widen_float8_pair(uint32_t word) {
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(word)));
#else
  // As in `to_float`. The carry out of a magnitude of all ones makes it NaN.
  const uint32_t spread = __byte_perm(word, 0, 0x1404), magnitudes = (spread & 0x7f007f00) >> 1;
  halves = (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  asm("mul.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5c005c00));
#endif
  return halves;
}

/// Indices must be constants after unrolling, or the pack moves to local memory.
template <class T, int kCount>
struct Pack {
  using Element = T;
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
      // A plain assignment may be split into words.
      for_each_access(
          [to](int access, Access stored) { __stwb(reinterpret_cast<Access*>(to) + access, stored); });
    }
  }

  /// Without a branch, so that the work for several stores can overlap.
  SUREKERN_DEVICE void store_if(bool condition, T* to) const {
    static_assert(kBytes == 16);
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}" ::"r"(
            int(condition)),
        "l"(__cvta_generic_to_global(to)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  }

  SUREKERN_DEVICE void store_shared(T* to) const {
    for_each_access([to](int access, Access stored) { reinterpret_cast<Access*>(to)[access] = stored; });
  }

  /// Rounds `value(0)`, `value(1)`, ... to T.
  template <class Value>
  static SUREKERN_DEVICE Pack of(Value value) {
    Pack pack;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if constexpr (sizeof(T) == 4) {
        pack.words[word] = __float_as_uint(value(word));
      } else if constexpr (sizeof(T) == 1) {
        pack.words[word] = pack_float8_pair(value(4 * word), value(4 * word + 1)) |
                           pack_float8_pair(value(4 * word + 2), value(4 * word + 3)) << 16;
      } else {
        const float low = value(2 * word);
        pack.words[word] = pack_pair<T>(low, kCount > 1 ? value(2 * word + 1) : 0.0f);
      }
    }
    return pack;
  }

  /// `element(0)`, `element(1)`, ... with their bits as they are.
  template <class ElementAt>
  static SUREKERN_DEVICE Pack of_elements(ElementAt element) {
    Pack pack;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if constexpr (sizeof(T) == 4) {
        pack.words[word] = __float_as_uint(element(word));
      } else {
        pack.words[word] = __byte_perm(element(2 * word).bits, element(2 * word + 1).bits, 0x5410);
      }
    }
    return pack;
  }

  /// The compiler would otherwise keep the floats that it made of this pack earlier, in twice the registers.
  SUREKERN_DEVICE Pack afresh() const {
    Pack pack = *this;
#pragma unroll
    for (int word = 0; word < kWords; ++word) asm volatile("" : "+r"(pack.words[word]));
    return pack;
  }

  /// Makes the elements before `count` 0.
  SUREKERN_DEVICE void drop_first(int count) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      words[word] &= __funnelshift_lc(0, 0xffffffff, greater(8 * int(sizeof(T)) * count - 32 * word, 0));
    }
  }

  /// Makes the elements from `count` on 0.
  SUREKERN_DEVICE void keep_first(int count) {
    Pack dropped = *this;
    dropped.drop_first(count);
#pragma unroll
    for (int word = 0; word < kWords; ++word) words[word] ^= dropped.words[word];
  }

  static SUREKERN_DEVICE Pack filled(float value) {
    return of([value](int) { return value; });
  }

  /// What multiplying and adding leave as it is. Unlike `filled`, these are constants.
  static SUREKERN_DEVICE Pack ones() {
    return repeating(sizeof(T) == 4 ? 0x3f800000 : std::is_same_v<T, Float16> ? 0x3c003c00 : 0x3f803f80);
  }
  static SUREKERN_DEVICE Pack negative_zeros() { return repeating(sizeof(T) == 4 ? 0x80000000 : 0x80008000); }

  SUREKERN_DEVICE T element(int index) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[index]);
    } else {
      constexpr int kPerWord = 4 / sizeof(T);
      return T{decltype(T::bits)(words[index / kPerWord] >> index % kPerWord * 8 * sizeof(T))};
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

  static SUREKERN_DEVICE Pack repeating(uint32_t bits) {
    Pack pack;
#pragma unroll
    for (int word = 0; word < kWords; ++word) pack.words[word] = bits;
    return pack;
  }

  template <class Visit>
  SUREKERN_DEVICE void for_each_access(Visit visit) const {
#pragma unroll
    for (int access = 0; access < kAccesses; ++access) {
      Access bits;
      __builtin_memcpy(&bits, words + 4 * access, sizeof bits);
      visit(access, bits);
    }
  }
};

/// A global address that the compiler would otherwise build from its terms at each use, and after any wait.
template <class T>
SUREKERN_DEVICE T* computed_here(T* global) {
  size_t address = __cvta_generic_to_global(static_cast<const void*>(global));
  asm volatile("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

/// The elements in the widest access.
template <class T>
inline constexpr int kChunk = 16 / sizeof(T);

}  // namespace surekern::detail
