// One thread's logits. The first pass reads them all and keeps a summary of each segment. Later passes read
// only the segments whose highest logit matters to them.
#pragma once

#include <cfloat>

#include "surekern/cuda/math.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/topp/tuning.h"

namespace surekern::detail {

/// exp((logit - reference) / temperature). Where infinities meet, the minimum turns NaN into 0.
SUREKERN_DEVICE float relative_probability(float logit, float reference, float exponent_scale) {
  return fast_exp2(fminf(fmaf(logit, 0.5f, -0.5f * reference) * exponent_scale, 0.0f));
}

SUREKERN_DEVICE float probability_of(float logit, const Ranking& ranking) {
  return relative_probability(logit, ranking.highest, ranking.exponent_scale);
}

SUREKERN_DEVICE Mass weight_of(float logit, const Ranking& ranking) {
  return __float2ull_rn(probability_of(logit, ranking) * ranking.unit);
}

struct alignas(8) Segment {
  float highest;
  float sum;  ///< Of the probabilities relative to its own highest.
};

template <class T>
class Column {
 public:
  /// `memory` has `plan.shared_bytes()`.
  SUREKERN_DEVICE Column(const SamplingProblem& problem, const SamplingPlan& plan, const T* logits, int rank,
                         uint64_t* memory)
      : problem_(problem), plan_(plan), logits_(logits), rank_(rank), memory_(memory) {}

  /// The first pass. Returns the highest logit of this block's part, or NaN if it holds one.
  SUREKERN_DEVICE float summarise(float exponent_scale) {
    float highest = -kInfinity;
#pragma unroll 1
    for (int own = 0; own < plan_.rounds_per_block; ++own) {
      Segment summary{-kInfinity, 0};
      for_each_piece<kSheetRun>(own, [&](int32_t first) {
        const Piece<kSheetRun> piece = read<kSheetRun>(first);
#if !SK_NOPREFETCH
        prefetch(first + kSheet * plan_.sheets_per_round * plan_.blocks_per_row);
#endif
        float tops[2] = {summary.highest, piece[0]}, sums[2] = {0, 0};
#pragma unroll
        for (int i = 1; i < kSheetRun; ++i) tops[i % 2] = max_or_nan(tops[i % 2], piece[i]);
        const float top = max_or_nan(tops[0], tops[1]);
#pragma unroll
        for (int i = 0; i < kSheetRun; ++i)
          sums[i % 2] += relative_probability(piece[i], top, exponent_scale);
        const float rescale = relative_probability(summary.highest, top, exponent_scale);
        summary = {top, fmaf(summary.sum, rescale, sums[0] + sums[1])};
      });
      segment(own) = summary;
      highest = max_or_nan(highest, summary.highest);
    }
    return highest;
  }

  SUREKERN_DEVICE Segment& segment(int own) const {
    return reinterpret_cast<Segment&>(array(own)[threadIdx.x]);
  }
  SUREKERN_DEVICE uint64_t* spare_array(int number) const { return array(plan_.rounds_per_block + number); }

  /// Calls `visit(logit, id)` for each logit of this block's part that is at least `lowest`, and not -inf.
  template <class Visit>
  SUREKERN_DEVICE void for_each_token(float lowest, Visit visit) const {
    lowest = fmaxf(lowest, -FLT_MAX);
    const bool uses_kept = lowest >= kept_lowest_;
#pragma unroll 1
    for (int number = 0; uses_kept && number < kept_count_; ++number) {
      const Token token = kept(number);
      if (token.logit >= lowest) visit(token.logit, token.id);
    }
    // Each lane goes to its own next segment, so a warp's few segments are read at the same time.
    for (uint32_t left = segments_from(lowest) & (uses_kept ? unkept_segments_ : ~0u); left;
         left &= left - 1) {
      visit_segment(__ffs(left) - 1, lowest, visit);
    }
  }

  /// Copies the tokens from `lowest` up to shared memory for later passes, as far as there is room.
  SUREKERN_DEVICE void keep_from(float lowest) {
    kept_lowest_ = lowest = fmaxf(lowest, -FLT_MAX);
    kept_count_ = 0;
    for (unkept_segments_ = segments_from(lowest); unkept_segments_;
         unkept_segments_ &= unkept_segments_ - 1) {
      int count = kept_count_;
      visit_segment(__ffs(unkept_segments_) - 1, lowest, [&](float logit, int32_t id) {
        if (count < plan_.spare_arrays) kept(count) = {logit, id};
        ++count;
      });
      if (count > plan_.spare_arrays) break;
      kept_count_ = count;
    }
  }

  /// Writes `value(logit, id)` for this block's part. Logits under `lowest` may be passed as -inf.
  template <class Value>
  SUREKERN_DEVICE void write(float* out, int64_t stride, float lowest, Value value) const {
    const bool is_wide = stride == 1 && reinterpret_cast<uintptr_t>(out) % 16 == 0;
#pragma unroll 1
    for (int own = 0; own < plan_.rounds_per_block; ++own) {
      const bool reads = segment(own).highest >= lowest;
      for_each_piece<kShortRun>(own, [&](int32_t first) {
        const Piece<kShortRun> piece = reads ? read<kShortRun>(first) : Piece<kShortRun>::filled(-kInfinity);
#pragma unroll
        for (int four = 0; four < kShortRun; four += 4) {
          const int32_t id = first + offset_of(four);
          const auto values = Pack<float, 4>::of([&](int i) { return value(piece[four + i], id + i); });
          if (is_wide && id + 4 <= problem_.vocabulary) {
            values.store(out + id);
          } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              if (id + i < problem_.vocabulary) out[(id + i) * stride] = values[i];
            }
          }
        }
      });
    }
  }

  /// The id of any column's n-th place, counted through all sheets. It may be past the vocabulary.
  static SUREKERN_DEVICE int32_t id_in(unsigned column, unsigned place) {
    return place / kSheetRun * kSheet + column / 32 * (32 * kSheetRun) + column % 32 * kCount +
           offset_of(place % kSheetRun);
  }

  /// Ids past the vocabulary are -inf, which has no weight and ranks last.
  SUREKERN_DEVICE float logit_at(int32_t id) const {
    return id < problem_.vocabulary ? to_float(logits_[id * stride()]) : -kInfinity;
  }

 private:
  static constexpr int kCount = kChunk<T>;
  /// Later passes take half a run at a time, which spares registers and code.
  static constexpr int kShortRun = kSheetRun / 2;

  template <int kLength>
  using Piece = Pack<T, kLength>;

  struct alignas(8) Token {
    float logit;
    int32_t id;
  };

  /// A warp's lanes read neighbouring chunks, so a thread's own are 32 chunks apart.
  static __host__ __device__ constexpr int offset_of(unsigned place) {
    return place / kCount * (32 * kCount) + place % kCount;
  }

  SUREKERN_DEVICE int64_t stride() const { return problem_.arrays[SamplingProblem::kLogits].strides[0]; }
  SUREKERN_DEVICE uint64_t* array(int number) const { return memory_ + number * kSamplingThreads; }
  SUREKERN_DEVICE Token& kept(int number) const {
    return reinterpret_cast<Token&>(spare_array(number)[threadIdx.x]);
  }

  /// A bit for each of this thread's segments that reaches `lowest`.
  SUREKERN_DEVICE uint32_t segments_from(float lowest) const {
    uint32_t bits = 0;
#pragma unroll 2
    for (int own = 0; own < plan_.rounds_per_block; ++own)
      bits |= uint32_t{segment(own).highest >= lowest} << own;
    return bits;
  }

  /// Calls `body(first id)` for each `kLength` places of a segment, up to the vocabulary's end.
  template <int kLength, class Body>
  SUREKERN_DEVICE void for_each_piece(int own, Body body) const {
    const int places = plan_.sheets_per_round * kSheetRun,
              first = (own * plan_.blocks_per_row + rank_) * places;
#pragma unroll 1
    for (int place = first; place < first + places; place += kLength) {
      const int32_t id = id_in(threadIdx.x, place);
      if (id >= problem_.vocabulary) break;
      body(id);
    }
  }

  template <int kLength>
  SUREKERN_DEVICE Piece<kLength> read(int32_t first) const {
    const bool is_aligned = stride() == 1 && reinterpret_cast<uintptr_t>(logits_) % 16 == 0;
    if (!is_aligned || first + offset_of(kLength - 1) >= problem_.vocabulary) {
      return Piece<kLength>::of([&](int i) { return logit_at(first + offset_of(i)); });
    }
    Piece<kLength> piece;
#pragma unroll
    for (int chunk = 0; chunk < kLength / kCount; ++chunk) {
      const auto loaded = Pack<T, kCount>::load(logits_ + first + offset_of(chunk * kCount));
#pragma unroll
      for (int word = 0; word < 4; ++word) piece.words[4 * chunk + word] = loaded.words[word];
    }
    return piece;
  }

  /// Brings a warp's run of a later sheet into L2, a line a lane. `first` is this thread's first id there.
  SUREKERN_DEVICE void prefetch(int32_t first) const {
    const int32_t id = first + threadIdx.x % 32 * (kSheetRun - kCount);
    if (stride() == 1 && id < problem_.vocabulary)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(logits_ + id));
  }

  template <class Visit>
  SUREKERN_DEVICE void visit_segment(int own, float lowest, Visit visit) const {
    for_each_piece<kShortRun>(own, [&](int32_t first) {
      const Piece<kShortRun> piece = read<kShortRun>(first);
#pragma unroll
      for (int i = 0; i < kShortRun; ++i) {
        if (piece[i] >= lowest) visit(piece[i], first + offset_of(i));
      }
    });
  }

  const SamplingProblem& problem_;
  const SamplingPlan& plan_;
  const T* logits_;
  int rank_;
  uint64_t* memory_;

  float kept_lowest_ = kNaN;
  int kept_count_ = 0;
  uint32_t unkept_segments_ = 0;
};

}  // namespace surekern::detail
