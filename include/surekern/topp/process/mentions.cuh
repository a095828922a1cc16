// The tokens of one slice that a row's history or bias mentions, in shared memory.
//
// A bitmap lists them, and a token's rank among the listed is the place of its entry. Entries are few, so a
// slice with more tokens goes window by window. Counts are integers, and biases are added in order.
#pragma once

#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/topp/process/tuning.h"

namespace surekern::detail::topp {

inline constexpr int kSliceWords = kMostSliceIds / 32, kMentionEntries = 4096;
/// Ranks are kept for the first id of each span.
inline constexpr int kSpanIds = 64;

/// A bit for each id of a slice, between words that make reading past its ends harmless.
struct alignas(8) SliceBits {
  uint32_t words[kSliceWords + 4];

  SUREKERN_DEVICE uint32_t& word(int number) { return words[number + 2]; }
  SUREKERN_DEVICE uint64_t span(int number) const {
    const uint2 both = reinterpret_cast<const uint2*>(words)[number + 1];
    return uint64_t{both.y} << 32 | both.x;
  }
  /// The bits from `id` on, which is at least -32.
  SUREKERN_DEVICE uint32_t from(int id) const {
    return __funnelshift_r(words[(id >> 5) + 2], words[(id >> 5) + 3], id);
  }
};

struct MentionsShared {
  SliceBits listed;
  int listed_before[kMostSliceIds / kSpanIds];
  uint32_t of_warps[kProcessThreads / 32];
  Mention entries[kMentionEntries];
};

/// All the block's threads make each call together, but for `of`. Ids count from the slice's first.
class Mentions {
 public:
  /// Whole spans, and the ranks of their tokens.
  struct Window {
    Interval<int> spans, ranks;
  };

  SUREKERN_DEVICE Mentions(const ProcessProblem& problem, const ProcessProblem::Offsets& offsets,
                           const Penalties& penalties, int first_id, int ids, MentionsShared& shared)
      : problem_(problem),
        offsets_(offsets),
        penalties_(penalties),
        first_id_(first_id),
        ids_(ids),
        shared_(shared) {}

  SUREKERN_DEVICE int spans() const { return ceil_div(ids_, kSpanIds); }

  /// Lets its start travel while the settings are read.
  SUREKERN_DEVICE void prefetch_history() const {
    const Strided<1> line = problem_.line(ProcessProblem::kTokens, offsets_);
    const int bytes = size_of(line.dtype), place = threadIdx.x * 16;
    if (place < problem_.history) prefetch_to_l2(line.at<char>() + place * line.strides[0] * bytes);
  }

  /// Calls `meet(id)` for each mention. False if a setting or an id of the row is out of range.
  template <class Meet>
  SUREKERN_DEVICE bool list(Meet meet) {
#pragma unroll 2
    for (int word = threadIdx.x; word < 2 * spans() + 4; word += kProcessThreads)
      shared_.listed.words[word] = 0;
    __syncthreads();  // the bitmap is empty, and the settings are written
    const auto add = [&](unsigned id, int) {
      atomicOr(&shared_.listed.word(id / 32), 1u << id % 32);
      meet(id);
    };
    bool is_sound = problem_.accepts(penalties_);
    if (is_sound)
      is_sound = for_each_id(ProcessProblem::kTokens, int(penalties_.token_len), add) &
                 for_each_id(ProcessProblem::kBiasIds, problem_.biases, add);
    if (!__syncthreads_and(is_sound)) return false;

    const int each = ceil_div(spans(), kProcessThreads), begin = threadIdx.x * each,
              end = lesser(begin + each, spans());
    int own = 0;
#pragma unroll 1
    for (int span = begin; span < end; ++span) own += __popcll(shared_.listed.span(span));
    int before = warp_inclusive_sum(own, threadIdx.x % 32);
    if (threadIdx.x % 32 == 31) shared_.of_warps[threadIdx.x / 32] = before;
    __syncthreads();  // every warp's count is written
    const unsigned warp = threadIdx.x % 32,
                   of_warp = warp < kProcessThreads / 32 ? shared_.of_warps[warp] : 0;
    before += __reduce_add_sync(kWholeWarp, warp < threadIdx.x / 32 ? of_warp : 0) - own;
    total_ = __reduce_add_sync(kWholeWarp, of_warp);
#pragma unroll 1
    for (int span = begin; span < end; before += __popcll(shared_.listed.span(span++)))
      shared_.listed_before[span] = before;
    return true;
  }

  /// Fills the entries for as many spans from `first_span` on as fit. Calls `meet(id, entry)` for each
  /// mention.
  template <class Meet>
  SUREKERN_DEVICE Window fill(int first_span, Meet meet) {
    __syncthreads();  // the ranks are written, and the last window's entries have been read
    const int first_rank = shared_.listed_before[first_span];
    int end_span = spans();
    for (int fits = first_span + 1; total_ - first_rank > kMentionEntries && fits < end_span;) {
      const int middle = (fits + end_span + 1) / 2;
      if (listed_before(middle) - first_rank <= kMentionEntries) {
        fits = middle;
      } else {
        end_span = middle - 1;
      }
    }
    window_ = {{first_span, end_span}, {first_rank, listed_before(end_span)}};
    if (window_.ranks.empty()) return window_;
#pragma unroll 2
    for (int entry = threadIdx.x; entry < window_.ranks.end - first_rank; entry += kProcessThreads)
      shared_.entries[entry] = Mention::none();
    __syncthreads();  // they are empty
    for_each_id(ProcessProblem::kTokens, int(penalties_.token_len),
                [&, prompt_len = int(penalties_.prompt_len)](unsigned id, int place) {
                  if (!is_in_window(id)) return;
                  const int entry = entry_of(id);
                  uint32_t* const uses = &shared_.entries[entry].uses;
                  place < prompt_len ? atomicOr(uses, Mention::kInPrompt) : atomicAdd(uses, 1);
                  meet(id, entry);
                });
    for (int first = 0; first < problem_.biases; first += kProcessThreads) add_biases(first, meet);
    __syncthreads();  // and full
    return window_;
  }

  SUREKERN_DEVICE const SliceBits& listed() const { return shared_.listed; }

  SUREKERN_DEVICE Mention& of(int id) const { return shared_.entries[entry_of(id)]; }

 private:
  /// In bounds for any id of the slice.
  SUREKERN_DEVICE int entry_of(unsigned id) const {
    const uint64_t earlier = shared_.listed.span(id / kSpanIds) & ~(~uint64_t{0} << id % kSpanIds);
    const int rank = shared_.listed_before[id / kSpanIds] + __popcll(earlier);
    return (rank - window_.ranks.begin) & (kMentionEntries - 1);
  }
  SUREKERN_DEVICE int listed_before(int span) const {
    return span < spans() ? shared_.listed_before[span] : total_;
  }
  SUREKERN_DEVICE bool is_in_window(unsigned id) const { return window_.spans.holds(id / kSpanIds); }

  /// Calls `visit(id, place)` for the ids of a line that lie in the slice. False if this thread has met one
  /// that is out of range.
  template <class Visit>
  SUREKERN_DEVICE bool for_each_id(int array, int count, Visit visit) const {
    const int64_t stride = problem_.arrays[array].strides[0];
    return problem_.arrays[array].dtype == DType::int32
               ? for_each_id(problem_.row<const int32_t>(array, offsets_), stride, count, visit)
               : for_each_id(problem_.row<const int64_t>(array, offsets_), stride, count, visit);
  }

  template <class Id, class Visit>
  SUREKERN_DEVICE bool for_each_id(const Id* line, int64_t stride, int count, Visit visit) const {
    constexpr int kInFlight = 32 / sizeof(Id);
    bool is_sound = true;
    line += threadIdx.x * stride;
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kInFlight * kProcessThreads) {
      Id loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, line += kProcessThreads * stride)
        loaded[i] = first + i * kProcessThreads < count ? *line : -1;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        is_sound &= loaded[i] < problem_.vocabulary;
        if (loaded[i] >= first_id_ && loaded[i] < first_id_ + ids_)
          visit(int(loaded[i]) - first_id_, first + i * kProcessThreads);
      }
    }
    return is_sound;
  }

  /// One for each thread. Warps take turns, and so do a warp's lanes that have the same id.
  template <class Meet>
  SUREKERN_DEVICE void add_biases(int first, Meet meet) const {
    const int place = first + threadIdx.x;
    int id = -1;
    float value = 0;
    if (place < problem_.biases) {
      const int64_t given = problem_.line(ProcessProblem::kBiasIds, offsets_).integer(place);
      value = problem_.line(ProcessProblem::kBiasValues, offsets_).real(place);
      if (given >= first_id_ && given < first_id_ + ids_ && is_in_window(int(given) - first_id_))
        id = int(given) - first_id_;
    }
    if (id >= 0) meet(id, entry_of(id));
    const int turn = __popc(__match_any_sync(kWholeWarp, id) & ((1u << threadIdx.x % 32) - 1));
    const int turns = __reduce_max_sync(kWholeWarp, id < 0 ? 0 : turn + 1);
#pragma unroll 1
    for (int warp = 0; warp < lesser(ceil_div(problem_.biases - first, 32), kProcessThreads / 32); ++warp) {
#pragma unroll 1
      for (int now = 0; warp == threadIdx.x / 32 && now < turns; ++now) {
        if (id >= 0 && turn == now) of(id).bias += value;
        __syncwarp();
      }
      __syncthreads();  // this warp's are added
    }
  }

  const ProcessProblem& problem_;
  const ProcessProblem::Offsets& offsets_;
  const Penalties& penalties_;
  int first_id_, ids_;
  MentionsShared& shared_;
  int total_ = 0;
  Window window_;
};

}  // namespace surekern::detail::topp
