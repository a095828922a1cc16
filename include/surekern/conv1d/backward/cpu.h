// The convolution's gradients on the CPU.
//
// A tile is some steps of one channel, with vectors along time, or of a vector of channels. As floats, the
// two differ only in how far one step is from the next.
#pragma once

#include "surekern/conv1d/backward/args.h"
#include "surekern/conv1d/cpu.h"
#include "surekern/cpu/part_sums.h"

namespace surekern::detail::conv1d {
inline namespace SUREKERN_ISA {

template <class T, int kTaps, bool kAlongTime>
class GradientTile {
 public:
  /// The channels, which is also the distance between steps.
  static constexpr int kPitch = kAlongTime ? 1 : kLanes;
  /// Few enough to stay in L1, and to keep the chains of sums short.
  static constexpr int kSteps = kAlongTime ? 512 : 32;
  static constexpr int kBuffer = (kSteps + 2 * kTaps) * kPitch + 2 * kLanes;

  GradientTile(const ConvGradientProblem& problem, const FilterRows& filters, int64_t channel, float* scratch)
      : problem_(problem),
        channel_(channel),
        channels_(int(lesser<int64_t>(problem.channels - channel, kPitch))),
        inputs_(scratch + kTaps * kPitch),
        dz_(scratch + kBuffer) {
    const int width = problem.width;
    for (int i = 0; i < width; ++i)
      weights_[kTaps - width + i] =
          kAlongTime ? broadcast(problem.weight.real(channel, i)) : filters.weight(channel, i);
    bias_ = kAlongTime ? broadcast(problem.bias ? problem.bias.real(channel) : 0.0f) : filters.bias(channel);
  }

  /// Stores x's gradient for `steps` steps from `begin` on, and adds to a part's sums.
  void run(const ConvSequence& sequence, int64_t begin, int steps, const PartSums& sums, int64_t part) const {
    if (sequence.is_blank)
      return store(sequence, begin, steps, [&](int64_t) { return broadcast(sequence.blank); });
    const int width = problem_.width, read = int(lesser<int64_t>(sequence.length - begin, steps + width - 1));
    load_earlier(sequence, begin);
    load(problem_.x, sequence, begin, read, inputs_);
    load(problem_.grad_out, sequence, begin, read, dz_);
    std::memset(dz_ + read * kPitch, 0, (kTaps * kPitch + kLanes) * sizeof(float));
    const auto window = [inputs = inputs_](int64_t at) {
      return [=](int tap) { return load_vector(inputs + at + (tap + 1 - kTaps) * kPitch); };
    };
    const auto fetch_x = fetcher_of_next(problem_.x, sequence, begin, steps),
               fetch_grad_out = fetcher_of_next(problem_.grad_out, sequence, begin, steps),
               fetch_out = fetcher_of_next(problem_.out, sequence, begin, steps);
    for (int at = 0; problem_.silu && at < read * kPitch; at += kLanes) {
      fetch_x(at);
      fetch_grad_out(at);
      const Floats sum =
          filter<kTaps>(width, false, bias_, [&](int tap) { return weights_[tap]; }, window(at));
      store_vector(dz_ + at, load_vector(dz_ + at) * silu_slope(sum));
    }

    Floats totals[kTaps + 1] = {};
    for_each_vector(steps * kPitch, [&](int64_t at, int count) {
      if (!problem_.silu) {
        fetch_x(at);
        fetch_grad_out(at);
      }
      fetch_out(at);
      const Floats dz = first_lanes(load_vector(dz_ + at), count, 0);
      for (int tap = 0; tap < kTaps; ++tap) totals[tap] = multiply_add(dz, window(at)(tap), totals[tap]);
      totals[kTaps] += dz;
    });
    for (int plane = 0; plane <= width; ++plane) {
      const Floats total = totals[kTaps - width + plane];
      const Line<float> to{sums.at(part, plane, channel_), 1};
      kAlongTime ? void(*to.data += sum_lanes(total)) : to.store(0, channels_, to.load(0, channels_) + total);
    }
    store(sequence, begin, steps, [&](int64_t at) {
      const auto dz = [&](int tap) { return load_vector(dz_ + at + (kTaps - 1 - tap) * kPitch); };
      return filter<kTaps>(width, false, Floats{}, [&](int tap) { return weights_[tap]; }, dz);
    });
  }

 private:
  static constexpr int kAxis = kAlongTime ? Conv1dProblem::kTime : Conv1dProblem::kChannel;

  /// A function that prefetches a vector of the next tile in memory. Without it, memory idles while a tile is
  /// computed.
  auto fetcher_of_next(const Strided<3>& array, const ConvSequence& sequence, int64_t begin,
                       int steps) const {
    const T* here = array.at<const T>(sequence.index, channel_, sequence.first + begin);
    const uintptr_t first = reinterpret_cast<uintptr_t>(here) +
                            sizeof(T) * array.strides[kAxis] * (kAlongTime ? steps : kPitch),
                    step_bytes = sizeof(T) * array.strides[Conv1dProblem::kTime];
    return [=](int64_t at) { prefetch(first + uintptr_t(at) / kPitch * step_bytes); };
  }

  void load_earlier(const ConvSequence& sequence, int64_t begin) const {
    for (int back = 1; back < kTaps; ++back) {
      const auto from = problem_.input<T>(sequence, channel_, begin - back);
      const Floats step = from.first ? Line<const T>{from.first, from.stride}.load(0, channels_) : Floats{};
      std::memcpy(inputs_ - back * kPitch, &step, kPitch * sizeof(float));
    }
  }

  void load(const Strided<3>& array, const ConvSequence& sequence, int64_t begin, int steps,
            float* to) const {
    Line<const T> from{array.at<const T>(sequence.index, channel_, sequence.first + begin),
                       array.strides[kAxis]};
    if constexpr (kAlongTime) return copy_as_floats(from, steps, to);
    for (int t = 0; t < steps; ++t, from.data += array.strides[Conv1dProblem::kTime])
      store_vector(to + t * kLanes, from.load(0, channels_));
  }

  template <class Values>
  void store(const ConvSequence& sequence, int64_t begin, int steps, Values values) const {
    const Strided<3>& array = problem_.out;
    Line<T> to{array.at<T>(sequence.index, channel_, sequence.first + begin), array.strides[kAxis]};
    if constexpr (kAlongTime)
      return for_each_vector(steps, [&](int64_t at, int count) { to.store(at, count, values(at)); });
    for (int t = 0; t < steps; ++t, to.data += array.strides[Conv1dProblem::kTime])
      to.store(0, channels_, values(t * kLanes));
  }

  const ConvGradientProblem& problem_;
  int64_t channel_;
  int channels_;
  float *inputs_, *dz_;
  Floats weights_[kTaps] = {}, bias_;
};

template <class Tile>
Status find_body_gradients(const ConvGradientProblem& problem, Cpu cpu) {
  constexpr int64_t kBand = Tile::kPitch == 1 ? 1 : 256;  // channels that share cache lines and pages
  const int64_t part_tokens =
      greater<int64_t>(ceil_div(problem.tokens(), most_cpu_parts(problem.part_sums(1))), 4 * Tile::kSteps);
  const int64_t bands = ceil_div(problem.channels, kBand);
  FilterRows filters;
  if (Tile::kPitch > 1) SUREKERN_TRY(filters.load(problem));
  PartSums sums = problem.part_sums(ceil_div(problem.tokens(), part_tokens));
  FloatBuffer sum_buffer;
  SUREKERN_TRY(sum_buffer.allocate(sums.floats()));
  sums.data = sum_buffer.data();

  // Tasks go in the order of memory, where a long channel's parts follow each other.
  const bool parts_adjoin = Tile::kPitch == 1 && problem.length > part_tokens;
  const Tasks tasks{sums.parts * bands, 2 * lesser(part_tokens, problem.tokens()) * kBand, 2 * Tile::kBuffer};
  SUREKERN_TRY(parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
    const int64_t part = parts_adjoin ? task % sums.parts : task / bands;
    const int64_t band = parts_adjoin ? task / sums.parts : task % bands;
    const int64_t first = band * kBand, end = lesser(first + kBand, problem.channels);
    for (int plane = 0; plane < sums.planes; ++plane)
      std::fill(sums.at(part, plane, first), sums.at(part, plane, end), 0.0f);
    problem.for_each_piece(part * part_tokens, (part + 1) * part_tokens,
                           [&](const ConvSequence& sequence, int64_t begin, int64_t stop) {
                             for (; begin < stop; begin += Tile::kSteps) {
                               for (int64_t channel = first; channel < end; channel += Tile::kPitch) {
                                 Tile(problem, filters, channel, scratch)
                                     .run(sequence, begin, int(lesser<int64_t>(stop - begin, Tile::kSteps)),
                                          sums, part);
                               }
                             }
                           });
  }));
  return add_parts(sums, cpu);
}

template <class T>
Status convolve_backward(const Conv1dBackwardArgs<T>& args, Cpu cpu) {
  return run_checked(args, cpu, [cpu](ConvGradientProblem problem, auto type, auto taps) -> Status {
    using Element = typename decltype(type)::type;
    if (problem.channels == 0) return {};
    FloatBuffer scratch;
    SUREKERN_TRY(scratch.allocate(int64_t(problem.reader_bytes / sizeof(float))));
    if (problem.reader_bytes > 0) {
      problem.readers = StateReaders(scratch.data(), problem.slots.rows);
      problem.readers.link(problem);
    }
    SUREKERN_TRY(dispatch_flag(problem.walks_along_time(), [&](auto along_time) {
      return find_body_gradients<GradientTile<Element, decltype(taps)::value, decltype(along_time)::value>>(
          problem, cpu);
    }));
    return parallel_for(
        cpu, {problem.owners(), 16 * problem.channels * problem.state_length},
        [&](int64_t owner, float*) { problem.finish_ends<Element>(owner, 0, problem.channels); });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::conv1d
