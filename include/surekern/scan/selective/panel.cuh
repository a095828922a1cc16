// Arrays on their way through shared memory, 32 tokens at a time, read along whichever axis is contiguous.
#pragma once

#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/quad.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/scan/tuning.h"

namespace surekern::detail::scan {

/// 32 lines of up to 32 floats. Eight cells along either axis meet no bank conflict.
struct alignas(16) Panel {
  static constexpr int kPitch = 36;
  float cells[32 * kPitch + 24];

  static SUREKERN_DEVICE int place(int line, int step) { return kPitch * line + (line & ~7) + step; }
  SUREKERN_DEVICE float& at(int line, int step) { return cells[place(line, step)]; }
  SUREKERN_DEVICE float4& quad_at(int line, int step) { return reinterpret_cast<float4&>(at(line, step)); }
};

/// Of an array of (token, column).
struct PanelStrides {
  int64_t token, column;

  SUREKERN_DEVICE bool runs_along_tokens() const { return column != 1; }
  SUREKERN_DEVICE int64_t inner() const { return runs_along_tokens() ? token : 1; }
};

template <int kRank>
SUREKERN_DEVICE PanelStrides by_channel(const Strided<kRank>& array) {
  return {array.strides[1], array.strides[2]};
}

/// Half of a block's threads bring B, and the others C.
SUREKERN_DEVICE PanelStrides key_strides(const ScanProblem& problem) {
  const auto of = [](const Strided<4>& array) { return PanelStrides{array.strides[1], array.strides[3]}; };
  return fresh_thread_number() < 64 ? of(problem.k) : of(problem.q);
}

/// Four lanes share a channel, and each has a `part` of its entries, which are an array's last axis.
template <int kRank>
SUREKERN_DEVICE QuadPlace quad_of_entries(const Strided<kRank>& array, int64_t offset, int part,
                                          int entries) {
  const int64_t stride = array.strides[kRank - 1];
  return {array.data, array.dtype, offset + 4 * part * stride, stride, entries - 4 * part};
}

/// One thread's eight elements of each panel of such an array. The panel's lines are the columns, or with
/// `kLinesAreTokens` the tokens. It keeps little, to spare registers.
template <class T, int kColumns, bool kLinesAreTokens>
class Octet {
 public:
  using Elements = Pack<T, 8>;

  struct Place {
    int token, column;
  };

  /// Of the first of the eight.
  static SUREKERN_DEVICE Place place(PanelStrides strides) {
    const int thread = fresh_thread_number() % (4 * kColumns);
    if (strides.runs_along_tokens()) return {thread % 4 * 8, thread / 4};
    return {thread / (kColumns / 8), thread % (kColumns / 8) * 8};
  }

  /// How many of the eight lie within these tokens and columns. May be outside 0 to 8.
  static SUREKERN_DEVICE int count(PanelStrides strides, int tokens, int columns) {
    const auto [token, column] = place(strides);
    return strides.runs_along_tokens() ? (column < columns ? tokens - token : 0)
                                       : (token < tokens ? columns - column : 0);
  }

  /// `first` is the first token's first column. Returns whether, in a whole panel, the eight are one access.
  SUREKERN_DEVICE bool start(void* first, PanelStrides strides, int columns) {
    const auto [token, column] = place(strides);
    at_ = computed_here(static_cast<T*>(first) + (token * strides.token + column * strides.column));
    cell_ = kLinesAreTokens ? Panel::place(token, column) : Panel::place(column, token);
    return count(strides, kChunkTokens, columns) >= 8 && strides.inner() == 1 &&
           reinterpret_cast<uintptr_t>(at_) % 16 == 0;
  }

  SUREKERN_DEVICE void advance(PanelStrides strides) { at_ += kChunkTokens * strides.token; }
  SUREKERN_DEVICE void retreat(PanelStrides strides) {
    at_ = computed_here(at_ - kChunkTokens * strides.token);
  }
  SUREKERN_DEVICE void prefetch() const { prefetch_to_l2(at_); }

  SUREKERN_DEVICE Elements load() const { return Elements::load(computed_here(at_)); }
  SUREKERN_DEVICE void store(Elements elements) const { elements.store(at_); }

  /// An element at a time. The others are 0.
  SUREKERN_DEVICE Elements gather(PanelStrides strides, int tokens, int columns) const {
    const int own = count(strides, tokens, columns);
    const T* from = at_;
    T elements[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i, from = computed_here(from + strides.inner())) {
      if (i < own) elements[i] = *from;
    }
    return Elements::of_elements([&](int i) { return elements[i]; });
  }

  SUREKERN_DEVICE void scatter(Elements elements, PanelStrides strides, int tokens, int columns) const {
    const int own = count(strides, tokens, columns);
    T* to = at_;
#pragma unroll
    for (int i = 0; i < 8; ++i, to = computed_here(to + strides.inner())) {
      if (i < own) *to = elements.element(i);
    }
  }

  /// With `value(0)`, `value(1)`, ...
  template <class Value>
  SUREKERN_DEVICE void fill(Panel& panel, PanelStrides strides, Value value) const {
    const auto eight = Pack<float, 8>::of(value);
    if (strides.runs_along_tokens() != kLinesAreTokens) return eight.store_shared(panel.cells + cell_);
#pragma unroll
    for (int i = 0; i < 8; ++i) panel.cells[cell_ + i * Panel::kPitch] = eight[i];
  }

  SUREKERN_DEVICE Elements read(const Panel& panel, PanelStrides strides) const {
    if (strides.runs_along_tokens() == kLinesAreTokens)
      return Elements::of([&](int i) { return panel.cells[cell_ + i * Panel::kPitch]; });
    const auto eight = Pack<float, 8>::load(panel.cells + cell_);
    return Elements::of([&](int i) { return eight[i]; });
  }

 private:
  T* at_;
  int cell_;
};

}  // namespace surekern::detail::scan
