// Four entries of a Mamba-1 channel's state, as the backward pass keeps them in scratch memory.
#pragma once

#include "surekern/scan/tuning.h"

namespace surekern::detail::scan {

/// `T` is the type of x. In 16-bit types an entry is its upper three bytes: the fourth entry's fill the
/// others' lowest.
template <class T>
struct KeptQuad {
  static constexpr bool kIsWhole = kept_entry_bytes(sizeof(T)) == sizeof(float);

  uint32_t words[kIsWhole ? 4 : 3];

  static SUREKERN_DEVICE KeptQuad of(const float (&state)[4]) {
    KeptQuad quad;
#pragma unroll
    for (int i = 0; i < (kIsWhole ? 4 : 3); ++i) {
      const uint32_t bits = __float_as_uint(state[i]);
      quad.words[i] = kIsWhole ? bits : __byte_perm(bits, __float_as_uint(state[3]), 0x3215 + i);
    }
    return quad;
  }

  SUREKERN_DEVICE void widen(float (&state)[4]) const {
#pragma unroll
    for (int i = 0; i < 3; ++i) state[i] = __uint_as_float(kIsWhole ? words[i] : words[i] & ~0xffu);
    if constexpr (kIsWhole) {
      state[3] = __uint_as_float(words[3]);
    } else {
      state[3] =
          __uint_as_float(__byte_perm(__byte_perm(words[0], words[1], 0x0400), words[2], 0x4210) & ~0xffu);
    }
  }

  /// `part` is which of the channel's four quads it is.
  SUREKERN_DEVICE void store(char* channel, int part) const {
    if constexpr (kIsWhole) {
      reinterpret_cast<uint4*>(channel)[part] = {words[0], words[1], words[2], words[3]};
    } else {
      reinterpret_cast<uint2*>(channel)[part] = {words[0], words[1]};
      reinterpret_cast<uint32_t*>(channel)[8 + part] = words[2];
    }
  }

  static SUREKERN_DEVICE KeptQuad load(const char* channel, int part) {
    if constexpr (kIsWhole) {
      const uint4 all = reinterpret_cast<const uint4*>(channel)[part];
      return {{all.x, all.y, all.z, all.w}};
    } else {
      const uint2 two = reinterpret_cast<const uint2*>(channel)[part];
      return {{two.x, two.y, reinterpret_cast<const uint32_t*>(channel)[8 + part]}};
    }
  }
};

}  // namespace surekern::detail::scan
