// The convolution kernel for sequences that are contiguous in time.
//
// A thread computes a few 16-byte chunks of one row, and re-reads the inputs just before each from the cache,
// so nothing is carried from chunk to chunk. Chunks lie on the 16-byte boundaries of `out`, whatever the
// length. The few outputs before and after them are shared out one to a thread, as are all the outputs of a
// row whose x has another alignment.
#pragma once

#include "surekern/conv1d/filter.cuh"
#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/pack.cuh"

namespace surekern::detail {

template <class T, int kTaps>
__global__ void __launch_bounds__(kConvThreads)
    conv_along_time_kernel(const __grid_constant__ Conv1dProblem problem, const AlongTimePlan plan) {
  constexpr int kCount = kChunk<T>;
  using Chunk = Pack<T, kCount>;
  using History = Pack<T, kTaps>;

  const Division in_row = divide(int64_t{blockIdx.x} * kConvThreads + threadIdx.x, plan.threads_per_row);
  const Division in_batch = divide(in_row.quotient, problem.channels);
  const int64_t sequence = in_batch.quotient, channel = in_batch.remainder;
  if (sequence >= problem.batch) return;

  const T* x = problem.x.at<const T>(sequence, channel);
  T* out = problem.out.at<T>(sequence, channel);
  const auto phase = [](const T* row) { return int(reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T)); };
  const bool x_is_aligned = problem.x.strides[2] == 1 && phase(x) == phase(out);
  // Whole chunks, with all their inputs in x, cover [head, tail).
  const int64_t head =
      x_is_aligned ? lesser<int64_t>(round_up(phase(out) + kTaps, kCount) - phase(out), problem.length)
                   : problem.length;
  const int64_t tail = head + (problem.length - head) / kCount * kCount;
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll
    for (int chunk = 0; chunk < kConvChunks; ++chunk) {
      const int64_t start = (chunk * plan.threads_per_row + in_row.remainder) * kCount - phase(out);
      if (start >= head && start < tail) visit(chunk, start);
    }
  };
  wait_for_earlier_kernels();

  Chunk chunks[kConvChunks];
  History histories[kConvChunks];
  for_each_chunk([&](int chunk, int64_t start) {
    chunks[chunk] = Chunk::load(x + start);
    histories[chunk] = History::load(x + start - kTaps);
  });
  Filter<kTaps> filter;
  filter.load(problem, channel);

#pragma unroll 1
  for (int64_t single = in_row.remainder; single < head + problem.length - tail;
       single += plan.threads_per_row) {
    const int64_t t = single < head ? single : single - head + tail;
    T inputs[kTaps];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      inputs[tap] = problem.input<T>(sequence, channel, t + tap + 1 - kTaps);
    out[t] = from_float<T>(filter.apply(problem, [&](int tap) { return to_float(inputs[tap]); }));
  }
  for_each_chunk([&](int chunk, int64_t start) {
    const auto input = [&](int t) { return t < 0 ? histories[chunk][kTaps + t] : chunks[chunk][t]; };
    Chunk::of([&](int t) {
      return filter.apply(problem, [&](int tap) { return input(t + tap + 1 - kTaps); });
    }).store(out + start);
  });
}

}  // namespace surekern::detail
