// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): random bits as a pure function of a key and a counter.
#pragma once

#include "surekern/core/config.h"

namespace surekern::detail {

/// The first 64 of the 128 bits for this key and counter.
SUREKERN_HOST_DEVICE uint64_t philox(uint64_t key, uint64_t counter_low, uint64_t counter_high) {
  uint32_t key0 = uint32_t(key), key1 = uint32_t(key >> 32);
  uint32_t word0 = uint32_t(counter_low), word1 = uint32_t(counter_low >> 32);
  uint32_t word2 = uint32_t(counter_high), word3 = uint32_t(counter_high >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * word0;
    const uint64_t second = uint64_t{0xCD9E8D57} * word2;
    word0 = uint32_t(second >> 32) ^ word1 ^ key0;
    word1 = uint32_t(second);
    word2 = uint32_t(first >> 32) ^ word3 ^ key1;
    word3 = uint32_t(first);
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return uint64_t{word1} << 32 | word0;
}

/// Maps 64 random bits to [0, bound).
SUREKERN_HOST_DEVICE uint64_t uniform_below(uint64_t random, uint64_t bound) {
#ifdef __CUDA_ARCH__
  return __umul64hi(random, bound);
#else
  return uint64_t(__uint128_t{random} * bound >> 64);
#endif
}

}  // namespace surekern::detail
