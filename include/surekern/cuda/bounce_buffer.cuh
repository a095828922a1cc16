// Moving spans with any address, length and stride between global memory and registers.
//
// Global memory is accessed on its own 16-byte boundaries, and the bytes are shifted on their way out of
// shared memory. So a lane gets the same elements as from an aligned array, at nearly the same speed.
#pragma once

#include "surekern/core/overlap.h"
#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/shared.cuh"
#include "surekern/cuda/spans.h"

namespace surekern::detail {

/// Elements `index`, `index + step`, ... before `end`, and from `count` on zeros. Out of line, because it is
/// seldom needed and would crowd the registers.
template <class T>
__device__ __noinline__ void gather_to_shared(uint32_t to, const T* from, int64_t stride, int count,
                                              int index, int end, int step) {
  T* const elements = static_cast<T*>(__cvta_shared_to_generic(to));
  constexpr int kInFlight = 4;
  from += index * stride;
#pragma unroll 1
  for (; index < end; index += kInFlight * step) {
    T loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, from = computed_here(from + step * stride))
      loaded[i] = index + i * step < count ? *from : T{};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (index + i * step < end) elements[index + i * step] = loaded[i];
    }
  }
}

/// A subwarp's shared memory. All 32 lanes call `finish_loads`, `finish_reads` and `store`, even idle ones.
class BounceBuffer {
 public:
  SUREKERN_DEVICE BounceBuffer(unsigned char* memory, int lane, int lanes)
      : memory_(memory), lane_(lane), lanes_(lanes) {}

  /// Fills a span of chunks of `kCount`, and `kLead` elements besides, with the elements and then zeros. If
  /// it `is_short`, only one chunk a lane. It may read a few bytes on either side, but only inside `array`.
  template <int kCount, int kLead = 0, class T>
  SUREKERN_DEVICE void start_load(const T* first, int64_t stride, int count, Extent array,
                                  bool is_short = false) {
    constexpr int kPerChunk = kCount * sizeof(T) / 16, kVectors = kSpanChunks * kPerChunk,
                  kMore = ceil_div<int>(kLead * sizeof(T), 16);
    skew_ = stride == 1 ? int(reinterpret_cast<uintptr_t>(first) % 16) : 0;
    const auto* from = computed_here(reinterpret_cast<const unsigned char*>(first) - skew_ + 16 * lane_);
    const uint32_t to = shared_address(memory_) + 16 * lane_;
    const auto begin = int64_t(reinterpret_cast<uintptr_t>(first)) - skew_;
    const bool peels = begin < array.first;
    const int step = 16 * lanes_, bytes = count * int(sizeof(T));
    if (stride == 1 && !peels && bytes >= kVectors * step &&
        begin + (kVectors * step + 16 * kMore + 15) <= array.last) {
#pragma unroll
      for (int vector = 0; vector <= kVectors; ++vector) {
        if (vector < kVectors || lane_ <= kMore) start_copy(to + vector * step, from + vector * step);
      }
      return;
    }
    int patched = 0;
    if (stride == 1) {
      // A partial copy counts as 16 bytes to compute-sanitizer, so at the array's end it brings only zeros.
      int own_bytes = count > 0 ? skew_ + bytes : 0;
      if (begin + (own_bytes | 15) > array.last && !(peels && own_bytes < 16)) {
        if ((own_bytes & (step - 16)) == 16 * lane_) patched = lesser<int>(own_bytes % 16 / sizeof(T), count);
        own_bytes &= -16;
      }
      own_bytes -= 16 * lane_;
      const auto copy = [&](int vector) {
        start_partial_copy(to + vector * step, from + vector * step,
                           greater(lesser(own_bytes - vector * step, 16), 0));
      };
      if (lane_ > 0 || !peels) copy(0);
#pragma unroll
      for (int vector = 1; vector <= kVectors; ++vector) {
        if (vector == kPerChunk + 1 && is_short) break;
        if (vector < kVectors || lane_ <= kMore) copy(vector);
      }
    }
    if (stride != 1 || peels) {
      const int gathered = stride != 1 ? kVectors * step + 16 * kMore : 16 - skew_;
      gather_to_shared(shared_address(memory_) + skew_, first, stride, count, lane_,
                       gathered / int(sizeof(T)), lanes_);
    }
    if (patched > 0) {
      finish_copies();  // this lane's zeros, which the elements replace
      gather_to_shared(shared_address(memory_) + skew_, first, 1, count, count - patched, count, 1);
    }
  }

  static SUREKERN_DEVICE void finish_loads() {
    finish_copies();
    __syncwarp();  // every lane's part has landed
  }

  /// From element `first`, a multiple of 8 bytes, of what was loaded.
  template <class Values>
  SUREKERN_DEVICE Values read(int first) const {
    return shifted<Values>(first * int(sizeof(typename Values::Element)), skew_);
  }

  /// Between reading or storing a part, and writing or loading it again.
  static SUREKERN_DEVICE void finish_reads() { __syncwarp(); }

  template <class Values>
  SUREKERN_DEVICE void write(int first, const Values& values) {
    values.store_shared(elements<typename Values::Element>() + first);
  }

  /// At most `count` elements, at any place.
  template <class Values>
  SUREKERN_DEVICE void write_anywhere(int first, const Values& values, int count) {
    using T = typename Values::Element;
#pragma unroll
    for (int i = 0; i < Values::kBytes / int(sizeof(T)); ++i) {
      if (i < count) elements<T>()[first + i] = values.element(i);
    }
  }

  /// The first `count` elements that were written.
  template <int kCount, class T>
  SUREKERN_DEVICE void store(T* first, int64_t stride, int count, bool is_short = false) {
    __syncwarp();  // every lane's part is written
    using Vector = Pack<T, kChunk<T>>;
    const int to_boundary = int((0 - reinterpret_cast<uintptr_t>(first)) % 16 / sizeof(T));
    const int head = stride == 1 ? lesser(to_boundary, count) : count;
    const int middle = (count - head) & -kChunk<T>;
    const int skew = head * int(sizeof(T)), bytes = middle * int(sizeof(T));
    auto* const to = computed_here(reinterpret_cast<unsigned char*>(first + head));
#pragma unroll
    for (int vector = 0; vector < kSpanChunks * kCount / kChunk<T>; ++vector) {
      if (vector == ceil_div(kCount, kChunk<T>) && is_short) break;
      const int byte = 16 * (vector * lanes_ + lane_);
      shifted<Vector>(byte, skew % 16).store_if(byte < bytes, reinterpret_cast<T*>(to + byte));
    }
#pragma unroll 1
    for (int single = lane_; single < count - middle; single += lanes_) {
      const int index = single < head ? single : single + middle;
      first[index * stride] = elements<T>()[index];
    }
  }

 private:
  template <class T>
  SUREKERN_DEVICE T* elements() const {
    return reinterpret_cast<T*>(memory_);
  }

  /// Reads up to 8 bytes past the pack, for which `buffer_bytes` has room.
  template <class Values>
  SUREKERN_DEVICE Values shifted(int byte, int skew) const {
    constexpr int kWords = Values::kWords;
    uint32_t words[kWords + 2];
#pragma unroll
    for (int word = 0; word < kWords + 2; word += 2) {
      const uint2 pair = reinterpret_cast<const uint2*>(memory_ + (skew & -8) + byte)[word / 2];
      words[word] = pair.x;
      words[word + 1] = pair.y;
    }
#pragma unroll
    for (int word = 0; word <= kWords; ++word) words[word] = skew & 4 ? words[word + 1] : words[word];
    Values values;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      values.words[word] = sizeof(typename Values::Element) == 4
                               ? words[word]
                               : __funnelshift_r(words[word], words[word + 1], 8 * skew);
    }
    return values;
  }

  unsigned char* memory_;
  int lane_, lanes_;
  int skew_ = 0;  // in bytes, of the first element that was loaded
};

}  // namespace surekern::detail
