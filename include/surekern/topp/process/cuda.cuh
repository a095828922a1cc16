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

/// A thread first stores its pieces as if nothing were mentioned, and then mends the few logits that are.
template <bool kAligned, class T, class Out>
SUREKERN_DEVICE void stream_window(const Mentions& mentions, Interval<int> ids, const SliceBits& allowed,
                                   const Penalties& penalties, const SliceLine<const T>& logits,
                                   const SliceLine<Out>& out) {
  constexpr int kCount = kChunk<Out>, kInFlight = kAligned ? 64 / (kCount * sizeof(T)) : 2;
  const auto first = Piece<kCount, int>::first_of(&out[ids.begin], sizeof(Out), ids.end - ids.begin);
#pragma unroll 1
  for (auto batch = first.later(threadIdx.x); batch.exists();
       batch = batch.later(kInFlight * kProcessThreads)) {
    PieceInput<T, kCount, kAligned> loaded[kInFlight];
#pragma unroll
    for (int number = 0; number < kInFlight; ++number) {
      const auto piece = batch.later(number * kProcessThreads);
      if (piece.exists()) loaded[number] = {piece, &logits[ids.begin], logits.stride};
    }
    uint32_t to_mend = 0;
#pragma unroll
    for (int number = 0; number < kInFlight; ++number) {
      const auto piece = batch.later(number * kProcessThreads);
      if (!piece.exists()) break;
      const auto values = loaded[number].values();
      const uint32_t kept = allowed.from(ids.begin + piece.first) % (1 << kCount);
      to_mend |= (mentions.listed().from(ids.begin + piece.first) & kept) << number * kCount;
      piece.template store<kAligned>(
          Pack<Out, kCount>::of([&](int i) { return kept >> i & 1 ? values[i] : -kInfinity; }),
          &out[ids.begin], out.stride);
    }
    for (; to_mend; to_mend &= to_mend - 1) {
      const unsigned bit = __ffs(to_mend) - 1;
      const int id = ids.begin + batch.later(bit / kCount * kProcessThreads).first + bit % kCount;
      if (ids.holds(id))
        out[id] = from_float<Out>(penalties.applied_to(to_float(logits[id]), mentions.of(id)));
    }
  }
}

template <class T>
SUREKERN_DEVICE void change_mentioned(int count, const Mention* entries, const int* ids,
                                      const Penalties& penalties, SliceLine<T> logits) {
  constexpr int kInFlight = kMentionEntries / kProcessThreads;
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

struct ProcessShared {
  MentionsShared mentions;
  union {
    SliceBits allowed;
    int ids_of_entries[kMentionEntries];
  };
};

template <class T, class Out, Way kWay>
__global__ void __launch_bounds__(kProcessThreads, kResidentProcessBlocks)
    process_kernel(const __grid_constant__ ProcessProblem problem, const __grid_constant__ ProcessPlan plan,
                   int64_t first_row) {
  constexpr bool kSparse = kWay == Way::sparse;
  extern __shared__ ProcessShared process_memory[];
  ProcessShared& shared = *process_memory;
  __shared__ ProcessProblem::Offsets offsets;
  __shared__ Penalties penalties;
  if (threadIdx.x < ProcessProblem::kArrays)
    offsets.of[threadIdx.x] = problem.rows.locate(first_row + blockIdx.x / plan.slices, threadIdx.x);
  __syncthreads();  // the offsets are written
  const int first_id = blockIdx.x % plan.slices * plan.slice_ids,
            ids = lesser(problem.vocabulary - first_id, plan.slice_ids);
  const auto slice_of = [&](auto type, int array) {
    using Element = typename decltype(type)::type;
    const int64_t stride = kWay == Way::aligned ? 1 : problem.arrays[array].strides[0];
    return SliceLine<Element>{problem.row<Element>(array, offsets) + first_id * stride, stride};
  };
  const SliceLine<const T> logits = slice_of(Type<const T>{}, ProcessProblem::kLogits);
  Mentions mentions(problem, offsets, penalties, first_id, ids, shared.mentions);
  wait_for_earlier_kernels();
  if (threadIdx.x == 0) penalties = problem.penalties(offsets);
  mentions.prefetch_history();
  if constexpr (!kSparse) {
#pragma unroll 5
    for (int word = int(threadIdx.x) - 1; word <= 2 * mentions.spans(); word += kProcessThreads)
      shared.allowed.word(word) = word < 0 ? 0 : problem.allowed_word(offsets, first_id / 32 + word);
  }

  const bool is_sound = mentions.list([&](int id) {
    if (kSparse) prefetch_to_l2(&logits[id]);
  });
  const SliceLine<Out> out = slice_of(Type<Out>{}, ProcessProblem::kOut);
  if (!is_sound) {
    for (int id = threadIdx.x; id < ids; id += kProcessThreads) out[id] = from_float<Out>(kNaN);
    return;
  }
#pragma unroll 1
  for (int span = 0; span < mentions.spans();) {
    const Mentions::Window window = mentions.fill(span, [&](int id, int entry) {
      if (kSparse) atomicExch(shared.ids_of_entries + entry, id);  // each mention writes the same
    });
    if constexpr (kSparse) {
      change_mentioned(window.ranks.end - window.ranks.begin, shared.mentions.entries, shared.ids_of_entries,
                       penalties, out);
    } else {
      stream_window<kWay == Way::aligned>(mentions,
                                          {kSpanIds * span, lesser(kSpanIds * window.spans.end, ids)},
                                          shared.allowed, penalties, logits, out);
    }
    span = window.spans.end;
  }
}

template <class T, class Out, Way kWay>
Status launch_process(const ProcessProblem& problem, Cuda cuda) {
  KernelFacts facts;
  SUREKERN_TRY(kernel_facts<process_kernel<T, Out, kWay>>(facts));
  const ProcessPlan plan = plan_process(problem, facts.gpu);
  const int64_t most_rows = kMaxGridBlocks / plan.slices;
  for (int64_t first_row = 0; first_row < problem.rows.count; first_row += most_rows) {
    const Grid grid{lesser(most_rows, problem.rows.count - first_row) * plan.slices, kProcessThreads,
                    sizeof(ProcessShared)};
    SUREKERN_TRY(launch<process_kernel<T, Out, kWay>>(grid, cuda, problem, plan, first_row));
  }
  return {};
}

template <class T>
Status process_rows(const ProcessLogitsArgs<T>& args, Cuda cuda) {
  return run_checked(args, cuda, [cuda](const ProcessProblem& problem, auto type, auto out) {
    using Element = typename decltype(type)::type;
    using Out = typename decltype(out)::type;
    const Way way = way_through(problem);
    return way == Way::sparse    ? launch_process<Element, Element, Way::sparse>(problem, cuda)
           : way == Way::aligned ? launch_process<Element, Out, Way::aligned>(problem, cuda)
                                 : launch_process<Element, Out, Way::any>(problem, cuda);
  });
}

}  // namespace surekern::detail::topp
