// The tokens of one slice that a row's history or bias mentions, in shared memory.
//
// A bitmap lists them, and a token's rank among the listed is the place of its entry. Entries are few, so a
// slice with more tokens goes window by window. Counts are integers, and biases are added in order.
#pragma once

#include "surekern/cuda/warp.cuh"
#include "surekern/topp/process/tuning.h"

namespace surekern::detail::topp {

inline constexpr int kSliceWords = kMostSliceIds / 32, kMentionEntries = 2048;

/// A bit for each id of a slice, between two words that make reading past its ends harmless.
struct SliceBits {
  uint32_t words[kSliceWords + 2];

  SUREKERN_DEVICE uint32_t& word(int number) { return words[number + 1]; }
  /// The bits from `id` on, which is at least -32.
  SUREKERN_DEVICE uint32_t from(int id) const {
    return __funnelshift_r(words[(id + 32) >> 5], words[((id + 32) >> 5) + 1], id);
  }
};

struct MentionsShared {
  SliceBits listed;
  uint16_t listed_before[kSliceWords];
  uint32_t of_warps[kProcessThreads / 32];
  Mention entries[kMentionEntries];
};

/// All the block's threads make each call together, but for `rank` and `of`. Ids count from the slice's
/// first.
class Mentions {
 public:
  /// Whole words, and the ranks of their tokens.
  struct Window {
    Interval<int> words, ranks;
  };

  SUREKERN_DEVICE Mentions(const ProcessProblem& problem, const ProcessProblem::Offsets& offsets,
                           const Penalties& penalties, int first_id, int ids, MentionsShared& shared)
      : problem_(problem),
        offsets_(offsets),
        penalties_(penalties),
        first_id_(first_id),
        ids_(ids),
        shared_(shared) {}

  SUREKERN_DEVICE int words() const { return ceil_div(ids_, 32); }

  /// False if a setting or an id of the row is out of range.
  SUREKERN_DEVICE bool list() {
    for (int word = threadIdx.x; word < words() + 2; word += kProcessThreads) shared_.listed.words[word] = 0;
    __syncthreads();  // the bitmap is empty, and the settings are written
    const auto add = [&](int id, int) { atomicOr(&shared_.listed.word(id / 32), 1u << id % 32); };
    bool is_sound = problem_.accepts(penalties_);
    if (is_sound)
      is_sound = for_each_id(ProcessProblem::kTokens, int(penalties_.token_len), add) &
                 for_each_id(ProcessProblem::kBiasIds, problem_.biases, add);
    if (!__syncthreads_and(is_sound)) return false;

    const int each = ceil_div(words(), kProcessThreads), begin = threadIdx.x * each,
              end = lesser(begin + each, words());
    int own = 0;
    for (int word = begin; word < end; ++word) own += __popc(shared_.listed.word(word));
    int before = warp_inclusive_sum(own, threadIdx.x % 32);
    if (threadIdx.x % 32 == 31) shared_.of_warps[threadIdx.x / 32] = before;
    __syncthreads();  // every warp's count is written
    before -= own;
#pragma unroll
    for (int warp = 0; warp < kProcessThreads / 32; ++warp) {
      before += warp < threadIdx.x / 32 ? shared_.of_warps[warp] : 0;
      total_ += shared_.of_warps[warp];
    }
    for (int word = begin; word < end; before += __popc(shared_.listed.word(word++)))
      shared_.listed_before[word] = uint16_t(before);
    return true;
  }

  /// Fills the entries for as many words from `first_word` on as fit.
  SUREKERN_DEVICE Window fill(int first_word) {
    __syncthreads();  // the ranks are written, and the last window's entries have been read
    const int first_rank = shared_.listed_before[first_word];
    int end_word = words();
    for (int fits = first_word + 1; total_ - first_rank > kMentionEntries && fits < end_word;) {
      const int middle = (fits + end_word + 1) / 2;
      if (listed_before(middle) - first_rank <= kMentionEntries) {
        fits = middle;
      } else {
        end_word = middle - 1;
      }
    }
    window_ = {{first_word, end_word}, {first_rank, listed_before(end_word)}};
    if (window_.ranks.empty()) return window_;
    for (int entry = threadIdx.x; entry < window_.ranks.end - first_rank; entry += kProcessThreads)
      shared_.entries[entry] = Mention::none();
    __syncthreads();  // they are empty
    for_each_id(ProcessProblem::kTokens, int(penalties_.token_len),
                [&, prompt_len = int(penalties_.prompt_len)](int id, int place) {
                  if (!is_in_window(id)) return;
                  place < prompt_len ? atomicOr(&of(id).uses, Mention::kInPrompt)
                                     : atomicAdd(&of(id).uses, 1);
                });
    for (int first = 0; first < problem_.biases; first += kProcessThreads) add_biases(first);
    __syncthreads();  // and full
    return window_;
  }

  SUREKERN_DEVICE const SliceBits& listed() const { return shared_.listed; }

  /// The place of an id's entry. It is in bounds for any id of the slice.
  SUREKERN_DEVICE int entry_of(int id) const {
    const int rank =
        shared_.listed_before[id / 32] + __popc(shared_.listed.word(id / 32) & ((1u << id % 32) - 1));
    return (rank - window_.ranks.begin) & (kMentionEntries - 1);
  }
  SUREKERN_DEVICE Mention& of(int id) const { return shared_.entries[entry_of(id)]; }

 private:
  SUREKERN_DEVICE int listed_before(int word) const {
    return word < words() ? shared_.listed_before[word] : total_;
  }
  SUREKERN_DEVICE bool is_in_window(int id) const { return window_.words.holds(id / 32); }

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
  SUREKERN_DEVICE void add_biases(int first) const {
    const int place = first + threadIdx.x;
    int id = -1;
    float value = 0;
    if (place < problem_.biases) {
      const int64_t given = problem_.line(ProcessProblem::kBiasIds, offsets_).integer(place);
      value = problem_.line(ProcessProblem::kBiasValues, offsets_).real(place);
      if (given >= first_id_ && given < first_id_ + ids_ && is_in_window(int(given) - first_id_))
        id = int(given) - first_id_;
    }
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
