// The causal convolution on the CPU, with vectors along time or across channels, whichever is contiguous.
#pragma once

#include "surekern/conv1d/args.h"
#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"

namespace surekern::detail {
inline namespace SUREKERN_ISA {

/// One vector of outputs. `weight(tap)` and `input(tap)` count from the oldest of `kTaps` inputs.
template <int kTaps, class Weight, class Input>
[[gnu::always_inline]] inline Floats filter(int width, bool silu, Floats sum, Weight weight, Input input) {
  for (int tap = 0; tap < kTaps; ++tap) {
    if (tap >= kTaps - width) sum = multiply_add(weight(tap), input(tap), sum);
  }
  return silu ? sum / (1.0f + power_of_two(sum * -kLog2E)) : sum;
}

template <class T, int kTaps>
Status convolve_along_time(const Conv1dProblem& problem, Cpu cpu) {
  constexpr int64_t kTile = 2048;  // converted once into a buffer that stays in L1
  const int64_t tiles = ceil_div(problem.length, kTile);
  const Tasks tasks{problem.batch * problem.channels * tiles, lesser(kTile, problem.length),
                    kLanes * 2 + kTile};
  return parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
    const auto [row, tile] = divide(task, tiles);
    const auto [sequence, channel] = divide(row, problem.channels);
    const int64_t start = tile * kTile, length = lesser(kTile, problem.length - start);
    const int width = problem.width;

    float* inputs = scratch + 2 * kLanes;
    for (int back = 1; back < width; ++back) {
      inputs[-back] = to_float(problem.input<T>(sequence, channel, start - back));
    }
    copy_as_floats(Line<const T>{problem.x.at<const T>(sequence, channel, start), problem.x.strides[2]},
                   length, inputs);
    Floats weights[kTaps] = {};
    for (int i = 0; i < width; ++i) weights[kTaps - width + i] = broadcast(problem.weight.real(channel, i));
    const Floats bias = broadcast(problem.bias ? problem.bias.real(channel) : 0.0f);

    const Line<T> out{problem.out.at<T>(sequence, channel, start), 1};
    for_each_vector(length, [=, silu = problem.silu](int64_t first, int count) {
      const auto input = [=](int tap) { return load_vector(inputs + first + tap - (kTaps - 1)); };
      out.store(first, count, filter<kTaps>(width, silu, bias, [&](int tap) { return weights[tap]; }, input));
    });
  });
}

/// A vector of channels walks down `steps` steps with its last inputs in registers.
/// `filters` holds the bias and then each tap, as rows of `pitch` floats.
template <class T, int kTaps>
void walk_channels(const Conv1dProblem& problem, const float* filters, int64_t pitch, int64_t sequence,
                   int64_t channel, int count, int64_t start, int64_t steps) {
  const int width = problem.width;
  const auto load_input = [&](int64_t t) {
    if (t < 0 && !problem.state) return Floats{};
    const Strided<3>& from = t < 0 ? problem.state : problem.x;
    const T* first = from.at<const T>(sequence, channel, t < 0 ? problem.state_length + t : t);
    return Line<const T>{first, from.strides[1]}.load(0, count);
  };
  Floats weights[kTaps] = {}, window[kTaps] = {};
  for (int tap = 0; tap < kTaps; ++tap) {
    const int i = tap - (kTaps - width);
    if (i >= 0) weights[tap] = load_vector(filters + (1 + i) * pitch + channel);
    if (i > 0) window[tap] = load_input(start + tap - kTaps);
  }
  const Floats bias = load_vector(filters + channel);
  if (problem.is_update) {
    for (int lane = 0; lane < count; ++lane) problem.write_state<T>(sequence, channel + lane);
  }

  Line<const T> x{problem.x.at<const T>(sequence, channel, start), problem.x.strides[1]};
  Line<T> out{problem.out.at<T>(sequence, channel, start), problem.out.strides[1]};
  for (int64_t step = 0; step < steps; ++step) {
    for (int tap = 0; tap + 1 < kTaps; ++tap) window[tap] = window[tap + 1];
    window[kTaps - 1] = x.load(0, count);
    out.store(0, count,
              filter<kTaps>(
                  width, problem.silu, bias, [&](int tap) { return weights[tap]; },
                  [&](int tap) { return window[tap]; }));
    x.data += problem.x.strides[2];
    out.data += problem.out.strides[2];
  }
}

template <class T, int kTaps>
Status convolve_across_channels(const Conv1dProblem& problem, Cpu cpu) {
  const int64_t pitch = round_up<int64_t>(problem.channels, kLanes);
  FloatBuffer filters;
  SUREKERN_TRY(filters.allocate((1 + problem.width) * pitch));
  std::memset(filters.data(), 0, size_t(pitch) * sizeof(float));
  const Strided<1>& bias = problem.bias;
  const Strided<2>& weight = problem.weight;
  if (bias) copy_as_floats(bias.data, bias.dtype, 0, bias.strides[0], problem.channels, filters.data());
  for (int i = 0; i < problem.width; ++i) {
    copy_as_floats(weight.data, weight.dtype, weight.offset(0, i), weight.strides[0], problem.channels,
                   filters.data() + (1 + i) * pitch);
  }

  // Each step of a run is a stream of its own, and the hardware prefetches only so many.
  const int64_t run = problem.is_update ? problem.length : 8;
  constexpr int64_t kBand = 2048;
  const int64_t runs = ceil_div(problem.length, run), bands = ceil_div(problem.channels, kBand);
  const int64_t steps_cost = lesser(run, problem.length) + (problem.is_update ? 4 * problem.state_length : 0);
  const Tasks tasks{problem.batch * bands * runs, lesser(kBand, problem.channels) * steps_cost};
  return parallel_for(cpu, tasks, [&](int64_t task, float*) {
    const Division in_band = divide(task, runs);
    const Division in_sequence = divide(in_band.quotient, bands);
    const int64_t start = in_band.remainder * run, first_channel = in_sequence.remainder * kBand;
    for_each_vector(lesser(kBand, problem.channels - first_channel), [&](int64_t first, int count) {
      walk_channels<T, kTaps>(problem, filters.data(), pitch, in_sequence.quotient, first_channel + first,
                              count, start, lesser(run, problem.length - start));
    });
  });
}

template <class Args>
Status convolve(const Args& args, Cpu cpu) {
  return run_checked(args, [cpu](const Conv1dProblem& problem, auto type, auto taps) -> Status {
    using T = typename decltype(type)::type;
    constexpr int kTaps = decltype(taps)::value;
    if (problem.out) {
      SUREKERN_TRY(problem.walks_along_time() ? convolve_along_time<T, kTaps>(problem, cpu)
                                              : convolve_across_channels<T, kTaps>(problem, cpu));
    }
    if (problem.is_update || !problem.state_out) return {};
    return parallel_for(cpu, {problem.batch * problem.channels, problem.state_length},
                        [&](int64_t row, float*) {
                          const auto [sequence, channel] = divide(row, problem.channels);
                          problem.write_state<T>(sequence, channel);
                        });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
