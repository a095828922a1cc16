// Four channels' states in one lane's registers, as blocks of 4 x 4 that move along either axis.
#pragma once

#include "surekern/cuda/quad.cuh"
#include "surekern/cuda/shared.cuh"
#include "surekern/scan/piece.cuh"

namespace surekern::detail::scan {

/// Where a lane's channels lie in an array of (row, head, column, entry).
struct BlocksPlace {
  const Strided<4>& array;
  QuadOrder order;
  int64_t offsets[4];
  /// From the lane's first on. Either may be outside what it holds.
  int channels, entries;
};

/// `kLanes` lanes share the channels, and take turns at four entries. A line of a block is a channel, or with
/// the channels contiguous an entry.
template <int kLanes, int kQuads>
struct StateBlocks {
  static constexpr int kEntries = 4 * kQuads;
  float values[4][kEntries];

  /// Less the lane's first.
  static __host__ __device__ constexpr int entry_of(int value) { return value / 4 * 4 * kLanes + value % 4; }

  /// In shared memory, with each thread's own part. Loads into registers would make later loads wait for
  /// them.
  class Buffer {
   public:
    SUREKERN_DEVICE void start_loading(const BlocksPlace& place) {
      if (place.order == QuadOrder::none) {
        return for_each_element(place, [&](float& own, bool exists, int64_t offset) {
          own = exists ? load_float(place.array.data, place.array.dtype, offset) : 0;
        });
      }
      const auto start_as = [&](auto element) {
        for_each_quad<const decltype(element)>(place, [&](int line, int quad, auto* at, bool exists) {
          start_copy<4 * sizeof element>(shared_address(&own(line, quad)), at, exists);
        });
      };
      place.array.dtype == DType::float32 ? start_as(float{}) : start_as(BFloat16{});
    }

    SUREKERN_DEVICE Quad& own(int line, int quad) { return quads_[line][quad][threadIdx.x]; }

    /// Calls `body(own, exists, offset)` for each float.
    template <class Body>
    SUREKERN_DEVICE void for_each_element(const BlocksPlace& place, Body body) {
#pragma unroll
      for (int channel = 0; channel < 4; ++channel) {
#pragma unroll 1
        for (int i = 0; i < kEntries; ++i) {
          body(reinterpret_cast<float*>(&own(channel, i / 4))[i % 4],
               channel < place.channels && entry_of(i) < place.entries,
               place.offsets[channel] + entry_of(i) * place.array.strides[3]);
        }
      }
    }

   private:
    Quad quads_[4][kQuads][kRecurrentThreads];
  };

  SUREKERN_DEVICE void finish_loading(Buffer& buffer, DType dtype, QuadOrder order) {
    finish_copies();
    dispatch_on_device(order == QuadOrder::none ? DType::float32 : dtype, [&](auto element) {
      const auto read = [&](auto set) {
#pragma unroll
        for (int number = 0; number < 4 * kQuads; ++number) {
          const int line = number / kQuads, quad = number % kQuads;
          const auto four = Pack<decltype(element), 4>::load(
              reinterpret_cast<const decltype(element)*>(&buffer.own(line, quad)));
#pragma unroll
          for (int i = 0; i < 4; ++i) set(line, quad, i, four[i]);
        }
      };
      if (order == QuadOrder::channels)
        return read([&](int line, int quad, int i, float value) { values[i][4 * quad + line] = value; });
      read([&](int line, int quad, int i, float value) { values[line][4 * quad + i] = value; });
    });
  }

  SUREKERN_DEVICE void store(const BlocksPlace& place, Buffer& buffer) const {
    if (place.order == QuadOrder::none) {
#pragma unroll
      for (int number = 0; number < 4 * kEntries; ++number)
        reinterpret_cast<float*>(&buffer.own(number / kEntries, number % kEntries / 4))[number % 4] =
            values[number / kEntries][number % kEntries];
      return buffer.for_each_element(place, [&](float own, bool exists, int64_t offset) {
        if (exists) store_float(place.array.data, place.array.dtype, offset, own);
      });
    }
    dispatch_on_device(place.array.dtype, [&](auto element) {
      using Stored = decltype(element);
      const auto write = [&](auto get) {
        for_each_quad<Stored>(place, [&](int line, int quad, Stored* at, bool exists) {
          if (exists) Pack<Stored, 4>::of([&](int i) { return get(line, quad, i); }).store(at);
        });
      };
      if (place.order == QuadOrder::channels)
        return write([&](int line, int quad, int i) { return values[i][4 * quad + line]; });
      write([&](int line, int quad, int i) { return values[line][4 * quad + i]; });
    });
  }

 private:
  /// Calls `body(line, quad, address, exists)`.
  template <class Stored, class Body>
  static SUREKERN_DEVICE void for_each_quad(const BlocksPlace& place, Body body) {
    const bool across = place.order == QuadOrder::channels;
    const int64_t stride = place.array.strides[3];
#pragma unroll
    for (int line = 0; line < 4; ++line) {
      Stored* at = computed_here(static_cast<Stored*>(place.array.data) +
                                 (across ? place.offsets[0] + line * stride : place.offsets[line]));
      const int entries = (across ? 0 : line) < place.channels ? place.entries - (across ? line : 0) : 0;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad, at += 4 * kLanes * stride)
        body(line, quad, at, entry_of(4 * quad) < entries);
    }
  }
};

}  // namespace surekern::detail::scan
