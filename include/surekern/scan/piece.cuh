// An item as a kernel sees it: its tokens, and where its state comes from and goes to.
#pragma once

#include <cfloat>

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/math.cuh"
#include "surekern/scan/decay.h"
#include "surekern/scan/tuning.h"

namespace surekern::detail::scan {

struct GpuMath {
  static SUREKERN_DEVICE float exp2(float x) { return fast_exp2(x); }
  static SUREKERN_DEVICE float sigmoid(float x) { return detail::sigmoid(x); }
  static SUREKERN_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
};

/// Finite, so that a step of 0, as in padding, never gives NaN.
SUREKERN_DEVICE float finite_rate(float rate) { return max_or_nan(rate, -FLT_MAX); }

/// A part's sum of steps if it has a reset. Its decay is then 0, whatever the rate.
inline constexpr float kResetSteps = kInfinity;

struct Piece : ScanSequence {
  int sequence;
  bool is_part;
  /// Of its sequence, in the order of the walk.
  bool is_first, is_last;
  /// Either may be absent.
  Strided<4> from, to;

  /// False if the item needs nothing of this launch.
  SUREKERN_DEVICE bool find(const ScanParams& params, int64_t number) {
    const ScanProblem& problem = params.problem;
    const Item item = params.schedule.item(number);
    if (item.sequence < 0) return false;
    sequence = item.sequence;
    static_cast<ScanSequence&>(*this) = problem.sequence(sequence);
    is_part = item.parts > 1;
    is_first = item.part == 0;
    is_last = item.part + 1 == item.parts;
    from = is_part ? params.schedule.part_states : problem.state;
    to = is_part ? params.schedule.part_states : problem.state_out;
    if (is_part ? params.finds_transitions : !reads_state) from.data = nullptr;
    if (!is_part) return !params.finds_transitions;

    const int granule = params.schedule.granule,
              place = problem.is_reversed ? item.parts - 1 - item.part : item.part;
    const int64_t granules = divide(length + granule - 1, granule).quotient;
    const auto start = [&](int part) {
      return lesser(divide(granules * part, item.parts).quotient * granule, length);
    };
    const int64_t own = start(place), next = start(place + 1);
    first += own;
    length = next - own;
    row = row_out = number;
    if (!params.finds_transitions) to.data = nullptr;
    return !(is_blank && params.finds_transitions);
  }

  /// By a block of `threads`, for `channels` from `first_channel` on, numbered through all the heads.
  SUREKERN_DEVICE void fill_outputs(const ScanProblem& problem, int first_channel, int channels,
                                    int threads) const {
#pragma unroll 1
    for (int64_t flat = threadIdx.x; flat < length * channels; flat += threads) {
      const Division place = divide(flat, channels);
      const int channel = first_channel + int(place.remainder);
      problem.out.set_real(blank, index, first + place.quotient, channel / problem.head_size,
                           channel % problem.head_size);
    }
  }
};

/// Where a channel starts without a state.
SUREKERN_DEVICE float empty_state(const ScanProblem& problem, int column, int entry) {
  return column - first_transition_column(problem) == entry ? 1.0f : 0.0f;
}

}  // namespace surekern::detail::scan
