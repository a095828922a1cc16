// The gradients' body for rows that are contiguous in time.
//
// A warp takes a part of one channel's chunks, 32 at a time and from last to first. A chunk's last inputs
// need the first dz of the next, which come from the next lane, or for the last lane from the step
// before.
#pragma once

#include "surekern/conv1d/along_time.cuh"
#include "surekern/conv1d/backward/filter.cuh"
#include "surekern/cuda/warp.cuh"

namespace surekern::detail::conv1d {

/// A lane's chunk of x and of grad_out. See `TimeGradientsPlan::is_aligned`.
template <class T, int kTaps, bool kAligned>
struct GradientChunk {
  static constexpr int kCount = kAligned ? kChunk<T> : kLooseChunk;
  using Values = Pack<T, kCount>;

  TimeChunk<T, kTaps, kCount> x = {};
  Values grad_out = {};
  /// The row, and the time of its first step. An aligned chunk may hang over either end.
  int index = 0, first;
  bool is_blank = false;
  float blank = 0;

  /// A negative number is no chunk.
  SUREKERN_DEVICE GradientChunk(const ConvGradientProblem& problem, const TimeGradientsPlan& plan,
                                int64_t channel, int number) {
    const int length = first = int(problem.length);
    if (number < 0) return;
    index = plan.by_row_chunks.quotient(number);
    const T *row = problem.x.at<const T>(index, channel),
            *gradients = problem.grad_out.at<const T>(index, channel);
    first = (number - index * plan.row_chunks) * kCount -
            (kAligned ? int(reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T)) : 0);
    if constexpr (kAligned) {
      if (first >= length) return;
      x.for_each_pack([&](auto& pack, int t) {
        if (t == 0 || first + t > -x.kPieceCount) pack = pack.load(row + first + t);
      });
      grad_out = Values::load(gradients + first);
    } else {
      const ConvSequence sequence = problem.sequence(index);
      is_blank = sequence.is_blank;
      blank = sequence.blank;
      const auto gather = [&](auto& pack, const T* from, int64_t stride, int t) {
        pack = pack.of_elements([&](int i) {
          return !is_blank && unsigned(t + i) < unsigned(length) ? from[(t + i) * stride] : T{};
        });
      };
      x.for_each_pack(
          [&](auto& pack, int t) { gather(pack, row, problem.x.strides[Conv1dProblem::kTime], first + t); });
      gather(grad_out, gradients, problem.grad_out.strides[Conv1dProblem::kTime], first);
    }
  }

  /// Puts the state or zeros before the row's start, and zeros after its end.
  SUREKERN_DEVICE void trim(const ConvGradientProblem& problem, int64_t channel) {
    if (const int left = int(problem.length) - first; kAligned && left < kCount) {
      x.own.keep_first(left);
      grad_out.keep_first(left);
    }
    if (first >= kTaps) return;
    if constexpr (kAligned) {
      x.for_each_pack([&](auto& pack, int t) { pack.drop_first(-first - t); });
      grad_out.drop_first(-first);
    }
    if (!problem.state) return;
    const ConvSequence sequence = problem.sequence(index);
    x.for_each_pack([&](auto& pack, int t) {
      pack = pack.of_elements([&](int i) {
        const int time = first + t + i;
        const bool is_stored = time < 0 && time > -problem.width && time >= -sequence.kept;
        return is_stored ? *problem.state.at<const T>(sequence.row, channel, sequence.kept + time)
                         : pack.element(i);
      });
    });
  }

  SUREKERN_DEVICE void store(const ConvGradientProblem& problem, int64_t channel,
                             const Values& grad_x) const {
    T* const row = problem.out.at<T>(index, channel);
    const int length = int(problem.length);
    if (kAligned && first >= 0 && first + kCount <= length) return grad_x.store(row + first);
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
      if (unsigned(first + t) < unsigned(length))
        row[(first + t) * (kAligned ? 1 : problem.out.strides[Conv1dProblem::kTime])] =
            is_blank ? from_float<T>(blank) : grad_x.element(t);
    }
  }
};

template <class T, int kTaps, bool kAligned>
__global__ void __launch_bounds__(kConvThreads, kAligned ? 8 : 3)
    conv_time_gradients_kernel(const __grid_constant__ ConvGradientProblem problem,
                               const __grid_constant__ TimeGradientsPlan plan,
                               const __grid_constant__ PartSums part_sums) {
  using Chunk = GradientChunk<T, kTaps, kAligned>;
  constexpr int kCount = Chunk::kCount;
  const Division place = divide((int64_t{blockIdx.x} * kConvThreads + threadIdx.x) / 32, part_sums.parts);
  const int64_t channel = place.quotient;
  const int lane = threadIdx.x % 32, begin = int(place.remainder) * plan.part_chunks,
            end = begin + plan.part_chunks;
  const auto load = [&](int number) { return Chunk(problem, plan, channel, number < begin ? -1 : number); };
  wait_for_earlier_kernels();
  if (channel >= problem.channels) return;

  int number = lesser(end + 1, plan.chunks) - 32 + lane;
  Chunk next = load(number);
  const GradientFilters<T, kTaps, 1> filter(problem, channel, plan.has_whole_filters);
  FilterSums<kTaps> sums;
  float carried[kTaps - 1] = {};
#pragma unroll 1
  for (; number - lane + 32 > begin; number -= 32) {
    Chunk chunk = next;
    next = load(number - 32);
    chunk.trim(problem, channel);
    const auto window = [&](int t) { return [&, t](int tap) { return chunk.x.input(t + tap + 1 - kTaps); }; };
    float dz[kCount + kTaps - 1];
#pragma unroll
    for (int t = 0; t < kCount; ++t) dz[t] = filter.dz(0, chunk.grad_out[t], window(t));
#pragma unroll
    for (int t = 0; t < kTaps - 1; ++t) {
      const float later = __shfl_sync(kWholeWarp, lane == 0 ? carried[t] : dz[t], lane + 1);
      dz[kCount + t] = chunk.first + kCount < int(problem.length) ? later : 0.0f;
      carried[t] = dz[t];
    }
    if (number >= end || number < begin) continue;
#pragma unroll
    for (int t = 0; t < kCount; ++t) sums.add(dz[t], window(t));
    chunk.store(problem, channel, Chunk::Values::of([&](int t) {
                  return filter.gradient(0, [&](int later) { return dz[t + later]; });
                }));
  }
#pragma unroll
  for (int tap = 0; tap <= kTaps; ++tap) sums.of[tap] = warp_sum(sums.of[tap]);
  if (lane == 0) sums.store(part_sums, place.remainder, channel);
}

}  // namespace surekern::detail::conv1d
