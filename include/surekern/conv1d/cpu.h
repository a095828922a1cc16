// The causal convolution on the CPU, with vectors along time or across channels, whichever is contiguous.
#pragma once

#include "surekern/conv1d/args.h"
#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"

namespace surekern::detail::conv1d {
inline namespace SUREKERN_ISA {

/// One vector of outputs. `weight(tap)` and `input(tap)` count from the oldest of `kTaps` inputs.
template <int kTaps, class Weight, class Input>
[[gnu::always_inline]] inline Floats filter(int width, bool activates, Floats sum, Weight weight,
                                            Input input) {
  for (int tap = 0; tap < kTaps; ++tap) {
    if (tap >= kTaps - width) sum = multiply_add(weight(tap), input(tap), sum);
  }
  return activates ? silu(sum) : sum;
}

template <class T, int kTaps>
Status convolve_along_time(const Conv1dProblem& problem, Cpu cpu) {
  constexpr int64_t kTile = 2048;  // converted once into a buffer that stays in L1
  const int64_t tiles = ceil_div(problem.length, kTile);
  const Tasks tasks{problem.batch * problem.channels * tiles, lesser(kTile, problem.length),
                    kLanes * 2 + kTile};
  return parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
    const auto [row, tile] = divide(task, tiles);
    const auto [index, channel] = divide(row, problem.channels);
    const int64_t start = tile * kTile, length = lesser(kTile, problem.length - start);
    const int width = problem.width;

    const Line<const T> x{problem.x.at<const T>(index, channel, start), problem.x.strides[2]};
    float* inputs = scratch + 2 * kLanes;
    for (int back = 1; back < width; ++back)
      inputs[-back] = start > 0 ? to_float(x.data[-back * x.stride]) : 0.0f;
    copy_as_floats(x, length, inputs);
    Floats weights[kTaps] = {};
    for (int i = 0; i < width; ++i) weights[kTaps - width + i] = broadcast(problem.weight.real(channel, i));
    const Floats bias = broadcast(problem.bias ? problem.bias.real(channel) : 0.0f);

    const Line<T> out{problem.out.at<T>(index, channel, start), problem.out.strides[2]};
    // In three short loops, whose steps the processor can overlap. The sums replace the inputs behind them.
    for_each_vector(length, [=](int64_t first, int) {
      const auto input = [=](int tap) { return load_vector(inputs + first + tap - (kTaps - 1)); };
      store_vector(scratch + first,
                   filter<kTaps>(width, false, bias, [&](int tap) { return weights[tap]; }, input));
    });
    for (int64_t first = 0; problem.silu && first < length; first += kLanes) {
      // These keep memory busy meanwhile. What follows x's tile is usually the next one.
      prefetch(reinterpret_cast<uintptr_t>(x.data) + (length + first) * sizeof(T));
      prefetch(reinterpret_cast<uintptr_t>(out.data) + first * sizeof(T));
      store_vector(scratch + first, silu(load_vector(scratch + first)));
    }
    for_each_vector(length,
                    [=](int64_t first, int count) { out.store(first, count, load_vector(scratch + first)); });
  });
}

/// The bias and then each tap, as rows of floats along the channels.
class FilterRows {
 public:
  Status load(const Conv1dProblem& problem) {
    pitch_ = round_up<int64_t>(problem.channels, kLanes);
    SUREKERN_TRY(floats_.allocate((1 + problem.width) * pitch_));
    std::memset(floats_.data(), 0, size_t(pitch_) * sizeof(float));
    const Strided<1>& bias = problem.bias;
    const Strided<2>& weight = problem.weight;
    if (bias) copy_as_floats(bias.data, bias.dtype, 0, bias.strides[0], problem.channels, floats_.data());
    for (int i = 0; i < problem.width; ++i) {
      copy_as_floats(weight.data, weight.dtype, weight.offset(0, i), weight.strides[0], problem.channels,
                     floats_.data() + (1 + i) * pitch_);
    }
    return {};
  }

  Floats bias(int64_t channel) const { return load_vector(floats_.data() + channel); }
  Floats weight(int64_t channel, int i) const {
    return load_vector(floats_.data() + (1 + i) * pitch_ + channel);
  }

 private:
  FloatBuffer floats_;
  int64_t pitch_ = 0;
};

/// Neighbouring channels, and the steps that they walk.
struct ChannelBand {
  int64_t index, channel, channels, start, steps;
};

/// Each vector of channels walks with its last inputs in registers. `earlier(back, first, count)` gives those
/// before the band's first step.
template <class T, int kTaps, class Earlier>
void walk_band(const Conv1dProblem& problem, const FilterRows& filters, const ChannelBand band,
               Earlier earlier) {
  const int width = problem.width;
  const bool activates = problem.silu;
  const Line<const T> first_x{problem.x.at<const T>(band.index, band.channel, band.start),
                              problem.x.strides[1]};
  const Line<T> first_out{problem.out.at<T>(band.index, band.channel, band.start), problem.out.strides[1]};
  const int64_t x_stride = problem.x.strides[2], out_stride = problem.out.strides[2];
  for_each_vector(band.channels, [&](int64_t first, int count) {
    Floats weights[kTaps] = {}, window[kTaps] = {};
    for (int tap = 0; tap < kTaps; ++tap) {
      const int i = tap - (kTaps - width);
      if (i >= 0) weights[tap] = filters.weight(band.channel + first, i);
      if (i > 0) window[tap] = earlier(kTaps - tap, first, count);
    }
    const Floats bias = filters.bias(band.channel + first);
    Line<const T> x = first_x;
    Line<T> out = first_out;
    for (int64_t step = 0; step < band.steps; ++step, x.data += x_stride, out.data += out_stride) {
      for (int tap = 0; tap + 1 < kTaps; ++tap) window[tap] = window[tap + 1];
      window[kTaps - 1] = x.load(first, count);
      out.store(first, count,
                filter<kTaps>(
                    width, activates, bias, [&](int tap) { return weights[tap]; },
                    [&](int tap) { return window[tap]; }));
    }
  });
}

template <class T, int kTaps>
Status convolve_across_channels(const Conv1dProblem& problem, const FilterRows& filters, Cpu cpu) {
  constexpr int64_t kRun =
      8;  // each step of a run is a stream of its own, and the hardware prefetches only so many
  constexpr int64_t kBand = 2048;
  const int64_t runs = ceil_div(problem.length, kRun), bands = ceil_div(problem.channels, kBand);
  return parallel_for(
      cpu, {problem.batch * bands * runs, lesser(kBand, problem.channels) * kRun}, [&](int64_t task, float*) {
        const Division in_band = divide(task, runs);
        const Division in_batch = divide(in_band.quotient, bands);
        const int64_t start = in_band.remainder * kRun, channel = in_batch.remainder * kBand;
        const ChannelBand band{in_batch.quotient, channel, lesser(kBand, problem.channels - channel), start,
                               lesser(kRun, problem.length - start)};
        walk_band<T, kTaps>(problem, filters, band, [&](int back, int64_t first, int count) {
          if (start == 0) return Floats{};
          return Line<const T>{problem.x.at<const T>(band.index, channel, start - back), problem.x.strides[1]}
              .load(first, count);
        });
      });
}

template <class T>
void write_state(const Conv1dProblem& problem, const ConvSequence& sequence, const ChannelBand& band) {
  const int64_t entries = problem.state_length, stride = problem.state_out.strides[1];
  for (int64_t number = 0; number < entries; ++number) {
    const int64_t entry = problem.writes_newest_first(sequence) ? entries - 1 - number : number;
    const auto from = problem.input<T>(sequence, band.channel, sequence.length - entries + entry);
    const T zero{};
    copy_elements(Line<const T>{from.first ? from.first : &zero, from.stride},
                  Line<T>{problem.state_out.at<T>(sequence.row_out, band.channel, entry), stride},
                  band.channels);
  }
}

template <class T, int kTaps>
Status convolve_ends(const Conv1dProblem& problem, const FilterRows& filters, Cpu cpu) {
  constexpr int64_t kBand = 256;  // its state stays in L1
  const int64_t bands = ceil_div(problem.channels, kBand), steps = problem.end_steps();
  const Tasks tasks{problem.sequence_count() * bands,
                    lesser(kBand, problem.channels) * (steps + 2 * problem.state_length), kTaps * kBand};
  return parallel_for(cpu, tasks, [&](int64_t task, float* earlier) {
    const Division place = divide(task, bands);
    const ConvSequence sequence = problem.sequence(place.quotient);
    const int64_t channel = place.remainder * kBand;
    const ChannelBand band{sequence.index, channel, lesser(kBand, problem.channels - channel), sequence.first,
                           lesser(steps, sequence.length)};
    if (sequence.is_blank) {
      const T blank = from_float<T>(sequence.blank);
      for (int64_t t = 0; t < sequence.length; ++t) {
        const Line<T> out{problem.out.at<T>(band.index, channel, band.start + t), problem.out.strides[1]};
        copy_elements(Line<const T>{&blank, 0}, out, band.channels);
      }
      return;
    }
    for (int back = 1; band.steps > 0 && back < problem.width; ++back) {
      const auto from = problem.input<T>(sequence, channel, -back);
      const T zero{};
      copy_as_floats(Line<const T>{from.first ? from.first : &zero, from.stride}, band.channels,
                     earlier + back * kBand);
    }
    // The new state replaces the old one, and is made of inputs that an update's outputs may replace.
    if (problem.state_out) write_state<T>(problem, sequence, band);
    if (band.steps == 0) return;
    walk_band<T, kTaps>(problem, filters, band, [&](int back, int64_t first, int) {
      return load_vector(earlier + back * kBand + first);
    });
  });
}

template <class Args>
Status convolve(const Args& args, Function function, Cpu cpu) {
  return run_checked(
      args, function, cpu, [cpu](const Conv1dProblem& problem, auto type, auto taps) -> Status {
        using Element = typename decltype(type)::type;
        constexpr int kTaps = decltype(taps)::value;
        const bool across_channels = problem.has_body() && !problem.walks_along_time();
        FilterRows filters;
        if (across_channels || problem.end_steps() > 0) SUREKERN_TRY(filters.load(problem));
        if (problem.has_body()) {
          SUREKERN_TRY(across_channels ? convolve_across_channels<Element, kTaps>(problem, filters, cpu)
                                       : convolve_along_time<Element, kTaps>(problem, cpu));
        }
        return problem.has_ends() ? convolve_ends<Element, kTaps>(problem, filters, cpu) : Status{};
      });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::conv1d
