// The gradients' body for contiguous channels, and for any strides but contiguous time.
//
// A thread takes a few channels through a run of tokens, sequence by sequence. It walks on a few steps past
// the run, whose dz its last inputs need.
#pragma once

#include "surekern/conv1d/backward/filter.cuh"
#include "surekern/conv1d/channels.cuh"
#include "surekern/cuda/launch.cuh"

namespace surekern::detail::conv1d {

template <class T, int kTaps, bool kAdjacent>
class ChannelGradients {
 public:
  SUREKERN_DEVICE ChannelGradients(const ConvGradientProblem& problem, const Channels<T, kAdjacent>& channels,
                                   bool has_whole_filters)
      : problem_(problem), channels_(channels), filters_(problem, channels.first, has_whole_filters) {}

  SUREKERN_DEVICE void add_piece(const ConvSequence& sequence, int64_t begin, int steps) {
    constexpr int kChannel = Conv1dProblem::kChannel, kTime = Conv1dProblem::kTime;
    const int64_t start = sequence.first + begin;
    T* grad_x = problem_.out.at<T>(sequence.index, channels_.first, start);
    const auto store_next = [&](const Step& step) {
      channels_.store(grad_x, problem_.out.strides[kChannel], step);
      grad_x += problem_.out.strides[kTime];
    };
    if (sequence.is_blank) {
#pragma unroll 1
      for (; steps > 0; --steps) store_next(Step::of([&](int) { return sequence.blank; }));
      return;
    }

    const T* x = problem_.x.at<const T>(sequence.index, channels_.first, start);
    const T* grad_out = problem_.grad_out.at<const T>(sequence.index, channels_.first, start);
    const int readable = int(lesser<int64_t>(sequence.length - begin, steps + kTaps - 1));
    Step inputs[kInFlight], gradients[kInFlight];
    const auto load_next = [&](int place, int t) {
      inputs[place] = gradients[place] = {};
      if (t >= readable) return;
      inputs[place] = channels_.load(x, problem_.x.strides[kChannel]);
      gradients[place] = channels_.load(grad_out, problem_.grad_out.strides[kChannel]);
      x += problem_.x.strides[kTime];
      grad_out += problem_.grad_out.strides[kTime];
    };
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) load_next(t, t);
    float windows[kConvChannels][kTaps], dz[kConvChannels][kTaps] = {};
    load_earlier(windows, sequence, begin);

#pragma unroll 1
    for (int first = 0; first < steps + kTaps - 1; first += kInFlight) {
#pragma unroll
      for (int place = 0; place < kInFlight; ++place) {
        const int t = first + place;
        const Step input = inputs[place], gradient = gradients[place];
        load_next(place, t + kInFlight);
        const Step earliest = Step::of([&](int i) {
          const auto window = [&](int tap) { return windows[i][tap]; };
          push(windows[i], input[i]);
          push(dz[i], filters_.dz(i, gradient[i], window));
          if (t < steps) sums_[i].add(dz[i][kTaps - 1], window);
          return filters_.gradient(i, [&](int later) { return dz[i][later]; });
        });
        if (unsigned(t - (kTaps - 1)) < unsigned(steps)) store_next(earliest);
      }
    }
  }

  SUREKERN_DEVICE void store_sums(const PartSums& sums, int64_t part) const {
#pragma unroll
    for (int i = 0; i < kConvChannels; ++i) {
      if (channels_.holds(i)) sums_[i].store(sums, part, channels_.first + i * kApart);
    }
  }

 private:
  using Step = typename Channels<T, kAdjacent>::Step;
  static constexpr int kApart = Channels<T, kAdjacent>::kApart;
  /// More would cost a block on each multiprocessor.
  static constexpr int kInFlight = 4;

  SUREKERN_DEVICE void load_earlier(float (&windows)[kConvChannels][kTaps], const ConvSequence& sequence,
                                    int64_t begin) const {
    const bool reads_state = begin < kTaps - 1 && sequence.kept > 0;
    T earlier[kConvChannels][kTaps] = {};
    if (reads_state) {  // which may have any strides
#pragma unroll
      for (int tap = 1; tap < kTaps; ++tap) {
        const auto from = problem_.input<T>(sequence, channels_.first, begin + tap - kTaps);
#pragma unroll
        for (int i = 0; i < kConvChannels; ++i) {
          if (from.first && kTaps - tap < problem_.width && channels_.holds(i))
            earlier[i][tap] = from.first[i * kApart * from.stride];
        }
      }
    }
    const T* x = problem_.x.at<const T>(sequence.index, channels_.first, sequence.first + begin);
    Step steps[kTaps] = {};
#pragma unroll
    for (int back = 1; back < kTaps; ++back) {
      x -= problem_.x.strides[Conv1dProblem::kTime];
      if (!reads_state && back <= begin)
        steps[kTaps - back] = channels_.load(x, problem_.x.strides[Conv1dProblem::kChannel]);
    }
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) {
#pragma unroll
      for (int i = 0; i < kConvChannels; ++i)
        windows[i][tap] = reads_state ? to_float(earlier[i][tap]) : steps[tap][i];
    }
  }

  static SUREKERN_DEVICE void push(float (&window)[kTaps], float newest) {
#pragma unroll
    for (int tap = 0; tap + 1 < kTaps; ++tap) window[tap] = window[tap + 1];
    window[kTaps - 1] = newest;
  }

  const ConvGradientProblem& problem_;
  const Channels<T, kAdjacent>& channels_;
  const GradientFilters<T, kTaps, kConvChannels, kApart> filters_;
  FilterSums<kTaps> sums_[kConvChannels];
};

template <class T, int kTaps, bool kAdjacent>
__global__ void __launch_bounds__(kConvThreads, !kAdjacent       ? 2
                                                : sizeof(T) == 4 ? 3
                                                                 : 4)
    conv_channel_gradients_kernel(const __grid_constant__ ConvGradientProblem problem,
                                  const __grid_constant__ ConvGradientPlan plan,
                                  const __grid_constant__ PartSums sums) {
  const Division place = divide(int64_t{blockIdx.x} * kConvThreads + threadIdx.x, plan.channels.threads);
  const Channels<T, kAdjacent> channels(problem, place.remainder);
  wait_for_earlier_kernels();
  if (place.quotient >= plan.parts || channels.empty()) return;
  ChannelGradients<T, kTaps, kAdjacent> gradients(problem, channels, plan.channels.has_whole_filters);
  const int64_t first = place.quotient * plan.run_tokens;
  problem.for_each_piece(first, first + plan.run_tokens,
                         [&](const ConvSequence& sequence, int64_t begin, int64_t end) {
                           gradients.add_piece(sequence, begin, int(end - begin));
                         });
  gradients.store_sums(sums, place.quotient);
}

}  // namespace surekern::detail::conv1d
