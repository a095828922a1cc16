// A thread's few channels: moving one time step of them, and walking them through time.
#pragma once

#include "surekern/conv1d/filter.cuh"

namespace surekern::detail::conv1d {

/// See `ChannelPlan::adjacent`. Either way, a warp's accesses are contiguous if the channels are.
template <class T, bool kAdjacent>
class Channels {
 public:
  static constexpr int kApart = kAdjacent ? 1 : 32;

  /// Packing these would wait for their loads.
  struct Separate {
    T elements[kConvChannels];

    template <class Value>
    static SUREKERN_DEVICE Separate of(Value value) {
      Separate step;
#pragma unroll
      for (int i = 0; i < kConvChannels; ++i)
        step.elements[i] = Pack<T, 1>::of([&](int) { return value(i); }).element(0);
      return step;
    }
    SUREKERN_DEVICE float operator[](int i) const { return to_float(elements[i]); }
  };
  using Step = std::conditional_t<kAdjacent, Pack<T, kConvChannels>, Separate>;

  SUREKERN_DEVICE Channels(const Conv1dProblem& problem, int64_t thread)
      : first(kAdjacent ? thread * kConvChannels : thread / 32 * (32 * kConvChannels) + thread % 32),
        left_(int(lesser<int64_t>(problem.channels - first, 32 * kConvChannels))) {}

  SUREKERN_DEVICE bool empty() const { return left_ <= 0; }
  SUREKERN_DEVICE bool holds(int i) const { return kAdjacent || i * kApart < left_; }

  /// `from` is the first channel's element, and `stride` the distance between channels.
  SUREKERN_DEVICE Step load(const T* from, int64_t stride) const {
    if constexpr (kAdjacent) {
      return Step::load(from);
    } else {
      Step step = {};
#pragma unroll
      for (int i = 0; i < kConvChannels; ++i) {
        if (holds(i)) step.elements[i] = from[i * kApart * stride];
      }
      return step;
    }
  }

  SUREKERN_DEVICE Step load(Conv1dProblem::Step<T> from) const {
    return from.first ? load(from.first, from.stride) : Step{};
  }

  SUREKERN_DEVICE void store(T* to, int64_t stride, const Step& step) const {
    if constexpr (kAdjacent) {
      step.store(to);
    } else {
#pragma unroll
      for (int i = 0; i < kConvChannels; ++i) {
        if (holds(i)) to[i * kApart * stride] = step.elements[i];
      }
    }
  }

  int64_t first;

 private:
  int left_;
};

/// Convolves `steps` steps from `start` on, with the last inputs in registers and `kInFlight` more on their
/// way. `earlier(back)` gives the inputs before them. `between()` runs after those are read, and before any
/// output is written.
template <int kTaps, int kInFlight, class T, bool kAdjacent, class Earlier, class Between>
SUREKERN_DEVICE void walk(const Conv1dProblem& problem, const Channels<T, kAdjacent>& channels,
                          bool has_whole_filters, int64_t index, int64_t start, int64_t steps,
                          Earlier earlier, Between between) {
  using Step = typename Channels<T, kAdjacent>::Step;
  const T* x = problem.x.at<const T>(index, channels.first, start);
  T* out = problem.out.at<T>(index, channels.first, start);
  const auto load_next = [&] {
    const Step step = channels.load(x, problem.x.strides[Conv1dProblem::kChannel]);
    x += problem.x.strides[Conv1dProblem::kTime];
    return step;
  };

  Step ahead[kInFlight], before[kTaps];
#pragma unroll
  for (int step = 0; step < kInFlight; ++step) {
    if (step < steps) ahead[step] = load_next();
  }
#pragma unroll
  for (int tap = 1; tap < kTaps; ++tap) before[tap] = earlier(kTaps - tap);
  between();
  const Filters<T, kTaps, kConvChannels, Channels<T, kAdjacent>::kApart> filters(problem, channels.first,
                                                                                 has_whole_filters);
  float windows[kConvChannels][kTaps];
#pragma unroll
  for (int i = 0; i < kConvChannels; ++i) {
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) windows[i][tap] = before[tap][i];
  }

  for (; steps > 0; steps -= kInFlight) {
    const int left = int(lesser<int64_t>(steps, 2 * kInFlight));
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      if (step >= left) break;
      const Step inputs = ahead[step];
      if (step + kInFlight < left) ahead[step] = load_next();
      channels.store(out, problem.out.strides[Conv1dProblem::kChannel], Step::of([&](int i) {
#pragma unroll
                       for (int tap = 0; tap + 1 < kTaps; ++tap) windows[i][tap] = windows[i][tap + 1];
                       windows[i][kTaps - 1] = inputs[i];
                       return filters.apply(i, [&](int tap) { return windows[i][tap]; });
                     }));
      out += problem.out.strides[Conv1dProblem::kTime];
    }
  }
}

}  // namespace surekern::detail::conv1d
