// One thread's logits. The first pass reads them all and keeps a summary of each segment. Later passes read
// only the segments whose highest logit matters to them.
#pragma once

#include <cfloat>

#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/math.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/topp/tuning.h"

namespace surekern::detail::topp {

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

SUREKERN_DEVICE Mass weight_of(float logit, int32_t, const Ranking& ranking, NoDiscount) {
  return weight_of(logit, ranking);
}

/// A logit of -inf may come with any id.
template <class T>
SUREKERN_DEVICE Mass weight_of(float logit, int32_t id, const Ranking& ranking,
                               const DraftDiscount<T>& draft) {
  const float drafted = logit > -kInfinity ? __saturatef(to_float(draft.probs[id * draft.stride])) : 0.0f;
  return __float2ull_rn(fmaxf(fmaf(drafted, -draft.mass, probability_of(logit, ranking)), 0.0f) *
                        ranking.unit);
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

  /// Lets the first logits travel while the settings are read.
  SUREKERN_DEVICE void start_reading() const { prefetch(id_in(threadIdx.x, first_place(0))); }

  /// The first pass. Returns the highest logit of this block's part, or NaN if it holds one. Also calls
  /// `watch(logit, id)` for each logit, and for some -inf past the vocabulary.
  template <class Watch>
  SUREKERN_DEVICE float summarise(float exponent_scale, Watch watch) {
    float highest = -kInfinity;
#pragma unroll 1
    for (int own = 0; own < plan_.rounds_per_block; ++own) {
      Segment summary{-kInfinity, 0};
      for_each_run(own, true, [&](const Run& run, int32_t first) {
#pragma unroll
        for (int i = 0; i < kSheetRun; ++i) watch(run[i], first + offset_of(i));
        float tops[2] = {summary.highest, run[0]}, sums[2] = {0, 0};
#pragma unroll
        for (int i = 1; i < kSheetRun; ++i) tops[i % 2] = max_or_nan(tops[i % 2], run[i]);
        const float top = max_or_nan(tops[0], tops[1]);
#pragma unroll
        for (int i = 0; i < kSheetRun; ++i) sums[i % 2] += relative_probability(run[i], top, exponent_scale);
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
  /// With `kTakesAny` it may be given the other logits too, which spares a branch where most of them count.
  template <bool kTakesAny = false, class Visit>
  SUREKERN_DEVICE void for_each_token(float lowest, Visit visit) const {
    lowest = fmaxf(lowest, -FLT_MAX);
    const bool uses_kept = lowest >= kept_lowest_;
#pragma unroll 2
    for (int number = 0; number < (uses_kept ? kept_count_ : 0); ++number) {
      const Token token = kept(number);
      if (kTakesAny || token.logit >= lowest) visit(token.logit, token.id);
    }
    // Each lane goes to its own next segment, so a warp's few segments are read at the same time.
    for (uint32_t left = segments_from(lowest) & (uses_kept ? unkept_segments_ : ~0u); left;
         left &= left - 1) {
      visit_first_segment<kTakesAny>(left, lowest, visit);
    }
  }

  /// Copies the tokens from `lowest` up to shared memory for later passes, as far as there is room.
  SUREKERN_DEVICE void keep_from(float lowest) {
    kept_lowest_ = lowest = fmaxf(lowest, -FLT_MAX);
    kept_count_ = 0;
    for (unkept_segments_ = segments_from(lowest); unkept_segments_;
         unkept_segments_ &= unkept_segments_ - 1) {
      int count = kept_count_;
      visit_first_segment<true>(unkept_segments_, lowest, [&](float logit, int32_t id) {
        if ((logit >= lowest) & (count < plan_.spare_arrays)) kept(count) = {logit, id};
        count += logit >= lowest;
      });
      if (count > plan_.spare_arrays) break;
      kept_count_ = count;
    }
  }

  /// From now on, the draft's probabilities are prefetched with the logits.
  template <class Other>
  SUREKERN_DEVICE void read_beside(const DraftDiscount<Other>& draft) {
    if (draft.stride == 1) beside_ = reinterpret_cast<const char*>(draft.probs);
    beside_step_ = sizeof(Other);
  }
  SUREKERN_DEVICE void read_beside(NoDiscount) {}

  /// Frees the spare arrays.
  SUREKERN_DEVICE void forget_kept() { kept_lowest_ = kNaN; }

  /// Writes `value(logit, id)` for this block's part. Logits under `lowest` may be passed as -inf.
  template <class Value>
  SUREKERN_DEVICE void write(float* out, int64_t stride, float lowest, Value value) const {
    const bool is_wide = stride == 1 && reinterpret_cast<uintptr_t>(out) % 16 == 0;
#pragma unroll 1
    for (int own = 0; own < plan_.rounds_per_block; ++own) {
      const bool reads = segment(own).highest >= lowest;
      for_each_sheet(own, [&](int32_t first, bool) {
        const Run run = reads ? read(first) : Run::filled(-kInfinity);
#pragma unroll
        for (int four = 0; four < kSheetRun; four += 4) {
          const int32_t id = first + offset_of(four);
          const auto values = Pack<float, 4>::of([&](int i) { return value(run[four + i], id + i); });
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
  using Run = Pack<T, kSheetRun>;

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

  SUREKERN_DEVICE int first_place(int own) const {
    return (own * plan_.blocks_per_row + rank_) * plan_.sheets_per_round * kSheetRun;
  }

  /// Calls `body(first id, is last)` for each sheet of a segment, up to the vocabulary's end.
  template <class Body>
  SUREKERN_DEVICE void for_each_sheet(int own, Body body) const {
    int32_t first = id_in(threadIdx.x, first_place(own));
#pragma unroll 1
    for (int left = plan_.sheets_per_round; left > 0 && first < problem_.vocabulary; --left, first += kSheet)
      body(first, left == 1);
  }

  /// Calls `body(run, first id)`. Prefetches only one sheet, because long segments would overflow L2.
  template <class Body>
  SUREKERN_DEVICE void for_each_run(int own, bool prefetches, Body body) const {
    for_each_sheet(own, [&](int32_t first, bool is_last) {
      const Run run = read(first);
      const int others_sheets = is_last ? plan_.sheets_per_round * (plan_.blocks_per_row - 1) : 0;
      if (prefetches) prefetch(first + kSheet * (1 + others_sheets));
      body(run, first);
    });
  }

  SUREKERN_DEVICE Run read(int32_t first) const {
    const int32_t left = problem_.vocabulary - first;
    if (stride() != 1) return read_strided(first);
    const bool ends_in_a_chunk = left < 32 * kSheetRun && uint32_t(left) % (32 * kCount) - 1 < kCount - 1;
    if (reinterpret_cast<uintptr_t>(logits_) % 16 != 0 || ends_in_a_chunk) {
      const T* from = logits_ + first;
      return Run::of([&](int i) { return offset_of(i) < left ? to_float(from[offset_of(i)]) : -kInfinity; });
    }
    Run run;
#pragma unroll
    for (int i = 0; i < kSheetRun; i += kCount) {
      using Chunk = Pack<T, kCount>;
      const Chunk chunk =
          offset_of(i) < left ? Chunk::load(logits_ + first + offset_of(i)) : Chunk::filled(-kInfinity);
#pragma unroll
      for (int word = 0; word < 4; ++word) run.words[4 * i / kCount + word] = chunk.words[word];
    }
    return run;
  }

  /// Chunks are shifted in one by one, because 32 addresses at once would need too many registers.
  SUREKERN_DEVICE Run read_strided(int32_t first) const {
    Run run = Run::filled(0);
#pragma unroll 1
    for (int32_t id = first; id < first + 32 * kSheetRun; id += 32 * kCount) {
      const auto chunk = Pack<T, kCount>::of([&](int i) { return logit_at(id + i); });
#pragma unroll
      for (int word = 0; word < Run::kWords; ++word) {
        run.words[word] = word + 4 < Run::kWords ? run.words[word + 4] : chunk.words[word % 4];
      }
    }
    return run;
  }

  /// Brings a warp's run of a sheet into L2, a line a lane. `first` is this thread's first id there.
  SUREKERN_DEVICE void prefetch(int32_t first) const {
    const int32_t id = first + threadIdx.x % 32 * (kSheetRun - kCount);
    if (stride() == 1 && id < problem_.vocabulary) prefetch_to_l2(logits_ + id);
    if (beside_ && id < problem_.vocabulary) prefetch_to_l2(beside_ + id * beside_step_);
  }

  template <bool kTakesAny, class Visit>
  SUREKERN_DEVICE void visit_first_segment(uint32_t segments, float lowest, Visit visit) const {
    const int own = __ffs(segments) - 1;
    for_each_run(own, segments >> own & 2, [&](const Run& run, int32_t first) {
      uint32_t hits = 0;
#pragma unroll
      for (int i = 0; i < kSheetRun; ++i) hits |= run[i] >= lowest ? 1u << i : 0;
      // Either way gives the same, so it does not matter which lanes take part in the vote.
      if (kTakesAny && __any_sync(__activemask(), __popc(hits) > 2)) {
#pragma unroll
        for (int i = 0; i < kSheetRun; ++i) visit(run[i], first + offset_of(i));
        return;
      }
      for (; hits; hits &= hits - 1) {  // read again, from L1, because registers cannot be indexed
        const int32_t id = first + offset_of(__ffs(hits) - 1);
        visit(to_float(logits_[id * stride()]), id);
      }
    });
  }

  const SamplingProblem& problem_;
  const SamplingPlan& plan_;
  const T* logits_;
  int rank_;
  uint64_t* memory_;

  const char* beside_ = nullptr;
  int64_t beside_step_ = 0;
  float kept_lowest_ = kNaN;
  int kept_count_ = 0;
  uint32_t unkept_segments_ = 0;
};

}  // namespace surekern::detail::topp
