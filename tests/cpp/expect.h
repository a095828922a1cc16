// What the programs that test launch plans share.
#pragma once

#include <cstdio>

#include "surekern/core/convert.h"

static int failures = 0;
#define EXPECT(...) \
  (void)((__VA_ARGS__) || (std::printf("line %d: %s\n", __LINE__, #__VA_ARGS__), ++failures))

/// Plans look at addresses and never through them. These are too far apart to overlap.
static surekern::BFloat16* address(int array, int elements = 0) {
  return reinterpret_cast<surekern::BFloat16*>((uintptr_t(array + 1) << 44) + 2 * elements);
}
