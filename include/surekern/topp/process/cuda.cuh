// process_logits on a GPU. A block streams its slice through, or in place and without a bitmask touches only
// the logits that are mentioned.
#pragma once

#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/piece.cuh"
#include "surekern/topp/process/args.h"
#include "surekern/topp/process/mentions.cuh"

namespace surekern::detail::topp {

template <class T>
struct SliceLine {
  T* data;
  int64_t stride;

  SUREKERN_DEVICE T& operator[](int id) const { return data[id * stride]; }
};

template <class T, class Out>
SUREKERN_DEVICE void stream_window(const Mentions& mentions, Interval<int> ids, const SliceBits& allowed,
                                   const Penalties& penalties, SliceLine<const T> logits,
                                   SliceLine<Out> out) {
  constexpr int kCount = kChunk<Out>, kInFlight = 2;
  const auto first = Piece<kCount, int>::first_of(&out[ids.begin], sizeof(Out), ids.end - ids.begin);
#pragma unroll 1
  for (auto batch = first.later(threadIdx.x); batch.exists();
       batch = batch.later(kInFlight * kProcessThreads)) {
    LoadedPiece<T, kCount> loaded[kInFlight];
#pragma unroll
    for (int number = 0; number < kInFlight; ++number) {
      const auto piece = batch.later(number * kProcessThreads);
      if (piece.exists()) loaded[number] = {piece, &logits[ids.begin], logits.stride};
    }
#pragma unroll
    for (int number = 0; number < kInFlight; ++number) {
      const auto piece = batch.later(number * kProcessThreads);
      if (!piece.exists()) break;
      const auto values = loaded[number].values();
      const int id = ids.begin + piece.first;
      const uint32_t kept = allowed.from(id), listed = mentions.listed().from(id) & kept;
      const auto result = [&](int i) {
        if (listed >> i & 1) return penalties.applied_to(values[i], mentions.of(id + i));
        return kept >> i & 1 ? values[i] : -kInfinity;
      };
      piece.store(Pack<Out, kCount>::of(result), &out[ids.begin], out.stride);
    }
  }
}

/// `ids` has room for one for each entry.
template <class T>
SUREKERN_DEVICE void change_mentioned(const Mentions& mentions, Mentions::Window window,
                                      const Mention* entries, uint16_t* ids, const Penalties& penalties,
                                      SliceLine<T> logits) {
  for (int word = window.words.begin + threadIdx.x; word < window.words.end; word += kProcessThreads) {
    int entry = mentions.entry_of(32 * word);
    for (uint32_t bits = mentions.listed().from(32 * word); bits; bits &= bits - 1)
      ids[entry++] = uint16_t(32 * word + __ffs(bits) - 1);
  }
  __syncthreads();  // every entry has its id
  constexpr int kInFlight = ceil_div(kMentionEntries, kProcessThreads);
  const int count = window.ranks.end - window.ranks.begin;
  T loaded[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (const int entry = i * kProcessThreads + threadIdx.x; entry < count) loaded[i] = logits[ids[entry]];
  }
  asm volatile("" ::: "memory");  // or all the addresses would stay in registers
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (const int entry = i * kProcessThreads + threadIdx.x; entry < count)
      logits[ids[entry]] = from_float<T>(penalties.applied_to(to_float(loaded[i]), entries[entry]));
  }
}

template <class T, class Out, bool kSparse>
__global__ void __launch_bounds__(kProcessThreads, resident_process_blocks(kSparse))
    process_kernel(const __grid_constant__ ProcessProblem problem, const __grid_constant__ ProcessPlan plan,
                   int64_t first_row) {
  __shared__ MentionsShared shared;
  __shared__ std::conditional_t<kSparse, uint16_t[kMentionEntries], SliceBits> ids_or_allowed;
  __shared__ ProcessProblem::Offsets offsets;
  __shared__ Penalties penalties;
  if (threadIdx.x < ProcessProblem::kArrays)
    offsets.of[threadIdx.x] = problem.rows.locate(first_row + blockIdx.x / plan.slices, threadIdx.x);
  __syncthreads();  // the offsets are written
  const int first_id = blockIdx.x % plan.slices * plan.slice_ids,
            ids = lesser(problem.vocabulary - first_id, plan.slice_ids);
  const auto slice_of = [&](auto type, int array) {
    using Element = typename decltype(type)::type;
    const int64_t stride = problem.arrays[array].strides[0];
    return SliceLine<Element>{problem.row<Element>(array, offsets) + first_id * stride, stride};
  };
  Mentions mentions(problem, offsets, penalties, first_id, ids, shared);
  wait_for_earlier_kernels();
  if (threadIdx.x == 0) penalties = problem.penalties(offsets);
  if constexpr (!kSparse) {
    if (const int id = threadIdx.x * (128 / sizeof(T)); id < ids)
      prefetch_to_l2(&slice_of(Type<const T>{}, ProcessProblem::kLogits)[id]);
#pragma unroll 4
    for (int word = int(threadIdx.x) - 1; word <= mentions.words(); word += kProcessThreads)
      ids_or_allowed.word(word) = word < 0 ? 0 : problem.allowed_word(offsets, first_id / 32 + word);
  }

  const bool is_sound = mentions.list();
  const SliceLine<Out> out = slice_of(Type<Out>{}, ProcessProblem::kOut);
  if (!is_sound) {
    for (int id = threadIdx.x; id < ids; id += kProcessThreads) out[id] = from_float<Out>(kNaN);
    return;
  }
#pragma unroll 1
  for (int word = 0; word < mentions.words();) {
    const Mentions::Window window = mentions.fill(word);
    if constexpr (kSparse) {
      change_mentioned(mentions, window, shared.entries, ids_or_allowed, penalties, out);
    } else {
      stream_window(mentions, {32 * word, lesser(32 * window.words.end, ids)}, ids_or_allowed, penalties,
                    slice_of(Type<const T>{}, ProcessProblem::kLogits), out);
    }
    word = window.words.end;
  }
}

template <class T, class Out, bool kSparse>
Status launch_process(const ProcessProblem& problem, Cuda cuda) {
  KernelFacts facts;
  SUREKERN_TRY(kernel_facts<process_kernel<T, Out, kSparse>>(facts));
  const ProcessPlan plan = plan_process(problem, facts.gpu);
  const int64_t most_rows = kMaxGridBlocks / plan.slices;
  for (int64_t first_row = 0; first_row < problem.rows.count; first_row += most_rows) {
    const Grid grid{lesser(most_rows, problem.rows.count - first_row) * plan.slices, kProcessThreads};
    SUREKERN_TRY(launch<process_kernel<T, Out, kSparse>>(grid, cuda, problem, plan, first_row));
  }
  return {};
}

template <class T>
Status process_rows(const ProcessLogitsArgs<T>& args, Cuda cuda) {
  return run_checked(args, cuda, [cuda](const ProcessProblem& problem, auto type, auto out) {
    using Element = typename decltype(type)::type;
    return problem.is_sparse() ? launch_process<Element, Element, true>(problem, cuda)
                               : launch_process<Element, typename decltype(out)::type, false>(problem, cuda);
  });
}

}  // namespace surekern::detail::topp
