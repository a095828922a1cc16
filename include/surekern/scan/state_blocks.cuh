// Four channels' states in one lane's registers, as blocks of 4 x 4 that move along either axis.
#pragma once

#include "surekern/cuda/quad.cuh"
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

/// `kLanes` neighbouring lanes share the channels, and take turns at four entries.
template <int kLanes, int kQuads>
struct StateBlocks {
  static constexpr int kEntries = 4 * kQuads;
  float values[4][kEntries];

  static SUREKERN_DEVICE int first_entry() { return threadIdx.x % kLanes * 4; }
  /// Less the lane's first.
  static __host__ __device__ constexpr int entry_of(int value) { return value / 4 * 4 * kLanes + value % 4; }

  /// Bits on their way from memory.
  struct Loading {
    Quad lines[4][kQuads] = {};

    SUREKERN_DEVICE void start(const BlocksPlace& place) {
      const auto start_as = [&](auto element) {
        using Stored = decltype(element);
        if (place.order != QuadOrder::none)
          return for_each_quad<const Stored>(
              place, [&](int line, int quad, auto* at) { lines[line][quad] = Quad::load_whole(at); });
        for_each_element<const Stored>(
            place, [&](int channel, int i, auto* at) { lines[channel][i / 4].set(i % 4, *at); });
      };
      place.array.dtype == DType::float32 ? start_as(float{}) : start_as(BFloat16{});
    }
  };

  SUREKERN_DEVICE void finish(const Loading& loading, DType dtype, QuadOrder order) {
    dispatch_on_device(dtype, [&](auto element) {
#pragma unroll
      for (int line = 0; line < 4; ++line)
        convert_quads_of<decltype(element)>(loading.lines[line], values[line]);
    });
    if (order != QuadOrder::channels) return;
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
#pragma unroll
      for (int i = 0; i < kEntries; ++i) {
        if (i % 4 <= channel) continue;
        const float own = values[channel][i];
        values[channel][i] = values[i % 4][i / 4 * 4 + channel];
        values[i % 4][i / 4 * 4 + channel] = own;
      }
    }
  }

  SUREKERN_DEVICE void store(const BlocksPlace& place) const {
    dispatch_on_device(place.array.dtype, [&](auto element) {
      using Stored = decltype(element);
      if (place.order == QuadOrder::none) {
        for_each_element<Stored>(
            place, [&](int channel, int i, Stored* at) { *at = from_float<Stored>(values[channel][i]); });
      } else if (place.order == QuadOrder::entries) {
        for_each_quad<Stored>(place, [&](int line, int quad, Stored* at) {
          Pack<Stored, 4>::of([&](int i) { return values[line][4 * quad + i]; }).store(at);
        });
      } else {
        for_each_quad<Stored>(place, [&](int line, int quad, Stored* at) {
          Pack<Stored, 4>::of([&](int i) { return values[i][4 * quad + line]; }).store(at);
        });
      }
    });
  }

 private:
  /// A line is a channel, or with the channels contiguous an entry.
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
      for (int quad = 0; quad < kQuads; ++quad, at += 4 * kLanes * stride) {
        if (entry_of(4 * quad) < entries) body(line, quad, at);
      }
    }
  }

  template <class Stored, class Body>
  static SUREKERN_DEVICE void for_each_element(const BlocksPlace& place, Body body) {
    const int64_t stride = place.array.strides[3];
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
      Stored* at = static_cast<Stored*>(place.array.data) + place.offsets[channel];
      const int entries = channel < place.channels ? place.entries : 0;
#pragma unroll
      for (int i = 0; i < kEntries; ++i) {
        if (entry_of(i) < entries) body(channel, i, at);
        at = computed_here(at + (entry_of(i + 1) - entry_of(i)) * stride);
      }
    }
  }
};

}  // namespace surekern::detail::scan
