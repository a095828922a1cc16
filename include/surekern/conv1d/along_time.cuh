// The body for rows that are contiguous in time.
//
// A thread computes a few 16-byte chunks of one row, and re-reads the inputs just before each, so nothing is
// carried from chunk to chunk.
#pragma once

#include "surekern/conv1d/filter.cuh"
#include "surekern/cuda/bounce_buffer.cuh"
#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/launch.cuh"

namespace surekern::detail::conv1d {

/// A chunk of inputs, after the `kTaps` before it.
template <class T, int kTaps, int kCount = kChunk<T>>
struct TimeChunk {
  static constexpr int kPieceCount = lesser(kTaps, kCount), kPieces = kTaps / kPieceCount;
  Pack<T, kPieceCount> earlier[kPieces] = {};
  Pack<T, kCount> own;

  /// Calls `visit(pack, t)` with each pack, and its first element's time from the chunk's.
  template <class Visit>
  SUREKERN_DEVICE void for_each_pack(Visit visit) {
    visit(own, 0);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) visit(earlier[piece], piece * kPieceCount - kTaps);
  }

  SUREKERN_DEVICE float input(int t) const {
    return t < 0 ? earlier[(kTaps + t) / kPieceCount][(kTaps + t) % kPieceCount] : own[t];
  }

  SUREKERN_DEVICE Pack<T, kCount> convolved(const Filters<T, kTaps, 1>& filter) const {
    return Pack<T, kCount>::of(
        [&](int t) { return filter.apply(0, [&](int tap) { return input(t + tap + 1 - kTaps); }); });
  }
};

/// Chunks lie on 16-byte boundaries, whatever the length. A row's first and last may hang over its ends.
template <class T, int kTaps, bool kJoins>
SUREKERN_DEVICE void convolve_row(const Conv1dProblem& problem, const AlongTimePlan& plan, int64_t number,
                                  int thread, T* joined) {
  constexpr int kCount = kChunk<T>;
  const auto [index, channel] = divide(number, problem.channels);
  const T* const row = computed_here(problem.x.at<const T>(index, channel));
  const int start = thread * kCount - int(reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T));
  const int step = int(plan.threads_per_row) * kCount, length = int(problem.length);
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll
    for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
      if (start + chunk * step < length) visit(chunk, start + chunk * step);
    }
  };
  T* const out = kJoins ? joined : computed_here(problem.out.at<T>(index, channel));

  TimeChunk<T, kTaps> chunks[kSpanChunks];
  for_each_chunk([&](int chunk, int first) {
    chunks[chunk].for_each_pack([&](auto& pack, int t) {
      if (t == 0 || first + t > -TimeChunk<T, kTaps>::kPieceCount) pack = pack.load(row + first + t);
    });
  });
  const Filters<T, kTaps, 1> filter(problem, channel, plan.has_whole_filters);

  for_each_chunk([&](int chunk, int first) {
    if (first < kTaps) chunks[chunk].for_each_pack([&](auto& pack, int t) { pack.drop_first(-first - t); });
    const auto outputs = chunks[chunk].convolved(filter);
    if (first >= 0 && first + kCount <= length)
      return kJoins ? outputs.store_shared(out + first) : outputs.store(out + first);
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
      if (unsigned(first + t) < unsigned(length)) out[first + t] = outputs.element(t);
    }
  });
}

template <class T, int kTaps>
__global__ void __launch_bounds__(kConvThreads)
    conv_along_time_kernel(const __grid_constant__ Conv1dProblem problem, const AlongTimePlan plan) {
  const auto [number, thread] =
      divide(int64_t{blockIdx.x} * kConvThreads + threadIdx.x, plan.threads_per_row);
  wait_for_earlier_kernels();
  if (number < problem.batch * problem.channels)
    convolve_row<T, kTaps, false>(problem, plan, number, int(thread), nullptr);
}

/// The rows go first to shared memory, as far from 16-byte boundaries as they lie in `out`.
template <class T, int kTaps>
__global__ void __launch_bounds__(kConvThreads)
    conv_joined_rows_kernel(const __grid_constant__ Conv1dProblem problem, const AlongTimePlan plan) {
  constexpr int kCount = kChunk<T>;
  alignas(16) __shared__ T joined[(kConvThreads * kSpanChunks + 1) * kCount];
  const int64_t first_row = int64_t{blockIdx.x} * plan.joined_rows;
  const int rows = int(lesser<int64_t>(problem.batch * problem.channels - first_row, plan.joined_rows)),
            length = int(problem.length);
  T* const first = problem.out.at<T>() + first_row * length;
  const int begin = int(reinterpret_cast<uintptr_t>(first) % 16 / sizeof(T)), end = begin + rows * length;
  const int row = threadIdx.x / unsigned(plan.threads_per_row),
            thread = threadIdx.x - row * int(plan.threads_per_row);
  wait_for_earlier_kernels();
  read_ahead(plan.ahead);
  if (row < rows)
    convolve_row<T, kTaps, true>(problem, plan, first_row + row, thread, joined + begin + row * length);
  __syncthreads();  // every row is whole

  T* const out = first - begin;
  const int head = lesser(round_up(begin, kCount), end), tail = greater(end / kCount * kCount, head);
#pragma unroll
  for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
    const int at = head + (chunk * kConvThreads + threadIdx.x) * kCount;
    if (at < tail) Pack<T, kCount>::load(joined + at).store(out + at);
  }
  const int single =
      begin + int(threadIdx.x) < head ? begin + threadIdx.x : tail + begin + threadIdx.x - head;
  if (single < end) out[single] = joined[single];
}

/// For any other alignment and strides. A subwarp takes one span of a row: see spans.h.
template <class T, int kTaps>
__global__ void __launch_bounds__(kConvThreads, kTaps > 4 ? 6 : 8)
    conv_buffered_rows_kernel(const __grid_constant__ Conv1dProblem problem, const BufferedRowsPlan plan) {
  constexpr int kCount = kChunk<T>, kSpan = 32 * kSpanChunks * kCount;
  alignas(16) extern __shared__ unsigned char conv_buffers[];
  const int lanes = plan.spans.lanes, lane = threadIdx.x & (lanes - 1), lane_bits = __ffs(lanes) - 1;
  const Division in_row =
      divide((int64_t{blockIdx.x} * kConvThreads + threadIdx.x) >> lane_bits, plan.spans.count);
  const Division in_batch = divide(in_row.quotient, problem.channels);
  const int64_t index = in_batch.quotient, channel = in_batch.remainder, start = in_row.remainder * kSpan;
  const int count = index < problem.batch ? int(lesser<int64_t>(problem.length - start, kSpan)) : 0;
  const int lead = start > 0 ? kTaps : 0;
  BounceBuffer buffer(conv_buffers + (threadIdx.x >> lane_bits) * plan.buffer_bytes, lane, lanes);
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll
    for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
      const int first = (chunk * lanes + lane) * kCount;
      if (first < count) visit(chunk, first);
    }
  };
  wait_for_earlier_kernels();

  buffer.start_load<kCount, kTaps>(problem.x.at<const T>(index, channel, start - lead),
                                   problem.x.strides[Conv1dProblem::kTime], count > 0 ? lead + count : 0,
                                   problem.x_extent);
  const Filters<T, kTaps, 1> filter(problem, channel, plan.has_whole_filters);
  BounceBuffer::finish_loads();
  TimeChunk<T, kTaps> chunks[kSpanChunks];
  for_each_chunk([&](int chunk, int first) {
    chunks[chunk].for_each_pack([&](auto& pack, int t) {
      if (lead + first + t >= 0)
        pack = buffer.read<std::remove_reference_t<decltype(pack)>>(lead + first + t);
    });
  });
  BounceBuffer::finish_reads();
  for_each_chunk([&](int chunk, int first) { buffer.write(first, chunks[chunk].convolved(filter)); });
  buffer.store<kCount>(problem.out.at<T>(index, channel, start), problem.out.strides[Conv1dProblem::kTime],
                       count);
}

template <class T, int kTaps>
Status launch_along_time(const Conv1dProblem& problem, Cuda cuda) {
  const AlongTimePlan plan = plan_along_time(problem, kTaps);
  if (plan.joined_rows > 0)
    return launch<conv_joined_rows_kernel<T, kTaps>>({plan.blocks, kConvThreads}, cuda, problem, plan);
  if (plan.threads_per_row > 0)
    return launch<conv_along_time_kernel<T, kTaps>>({plan.blocks, kConvThreads}, cuda, problem, plan);
  const BufferedRowsPlan buffered = plan_buffered_rows(problem, kTaps);
  return launch<conv_buffered_rows_kernel<T, kTaps>>({buffered.blocks, kConvThreads, buffered.shared_bytes()},
                                                     cuda, problem, buffered);
}

}  // namespace surekern::detail::conv1d
