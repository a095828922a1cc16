// What relay.cpp and server.cpp say to each other. Both processors lay out every struct alike.
//
// A call is a `Request`, its `Args`, the `Pointer`s in those, and each `Region` followed by its bytes. The
// answer is a `Reply`, the status's message, and each region's bytes again.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "kernels.h"

namespace surekern::arm {

inline constexpr size_t kEntries = sizeof(compiled::Kernels) / sizeof(compiled::Entry<char>);

struct Request {
  size_t entry, args_bytes, pointers, regions;
  Cpu cpu;
};

/// Where in the `Args` it lies, and into which region it points.
struct Pointer {
  size_t offset, region;
};

/// Memory of the caller. Arrays that overlap share one, so that a call in place stays one.
struct Region {
  uintptr_t start;
  size_t bytes;
};

struct Reply {
  Status::Code code;
  size_t message_bytes;
};

[[noreturn]] inline void fail(const std::string& why) {
  std::fprintf(stderr, "\nsurekern on Arm: %s\n", why.c_str());
  std::_Exit(1);
}

template <class T>
void send(FILE* to, const T* values, size_t count = 1) {
  if (std::fwrite(values, sizeof(T), count, to) != count) fail("the other end has stopped reading");
}

template <class T>
void receive(FILE* from, T* values, size_t count = 1) {
  if (std::fread(values, sizeof(T), count, from) != count) fail("the other end has stopped writing");
}

}  // namespace surekern::arm
