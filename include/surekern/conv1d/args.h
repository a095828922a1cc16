// The arguments of the causal convolution, their checks, and the form in which kernels get them.
#pragma once

#include "surekern/core/checks.h"
#include "surekern/core/strided.h"

namespace surekern {

enum class Activation { none, silu };

/// `T` is the type of x, as for NormArgs. A state holds a sequence's last S inputs, newest last.
template <class T = void>
struct Conv1dArgs {
  View<const T> x;  ///< (batch, channels, length)
  AnyInput weight;  ///< (channels, W) or (channels, 1, W), W from 1 to 8, any float type.
  AnyInput bias;    ///< Optional: (channels), any float type.
  Activation activation = Activation::none;
  View<const T> state;  ///< Optional: (batch, channels, S), S >= W - 1. Zeros by default.
  View<T> state_out;    ///< Optional: the new state, with state's shape if that is given. May be state.
  View<T> out;          ///< x's shape.
};

template <class T = void>
struct Conv1dUpdateArgs {
  View<const T> x;  ///< (batch, channels) or (batch, channels, steps)
  View<T> state;    ///< (batch, channels, S), S >= W - 1. Advanced in place.
  AnyInput weight;  ///< As in Conv1dArgs.
  AnyInput bias;    ///< As in Conv1dArgs.
  Activation activation = Activation::none;
  View<T> out;  ///< x's shape. May be x.
};

namespace detail {

inline constexpr int kMaxConvWidth = 8;
inline constexpr const char* kConvName = "causal_conv1d";
inline constexpr const char* kConvUpdateName = "causal_conv1d_update";

inline Status check_state(const char* name, const Array& state, const Array& x, int64_t width) {
  if (!state) return {};
  SUREKERN_TRY(check_same_type(name, state, "x", x));
  if (state.rank() == 3 && state.shape[0] == x.shape[0] && state.shape[1] == x.shape[1] &&
      state.shape[2] >= width - 1) {
    return {};
  }
  return wrong_value(name, " has shape ", state.shape, ", but must be (", x.shape[0], ", ", x.shape[1],
                     ", S): x's batch and channels, and S at least ", width - 1);
}

/// What both functions check, once x is known to have a batch and channels.
template <class Args>
Status check_filter(const Args& args) {
  const Array& weight = args.weight;
  SUREKERN_TRY(check_given("weight", weight));
  SUREKERN_TRY(check_float("weight", weight));
  SUREKERN_TRY(check_axes("weight", weight,
                          weight.rank() == 2 || (weight.rank() == 3 && weight.shape[1] == 1),
                          "(channels, W) or (channels, 1, W)"));
  if (weight.shape[0] != args.x.shape[1]) {
    return wrong_value("weight has shape ", weight.shape, ", but x has ", args.x.shape[1], " channels");
  }
  if (weight.shape.back() < 1 || weight.shape.back() > kMaxConvWidth) {
    return wrong_value("weight has shape ", weight.shape, ", but its width must be from 1 to ",
                       kMaxConvWidth);
  }
  SUREKERN_TRY(check_float("bias", args.bias));
  if (args.bias && args.bias.shape != Dims{args.x.shape[1]}) {
    return wrong_value("bias has shape ", args.bias.shape, ", but x has ", args.x.shape[1], " channels");
  }
  SUREKERN_TRY(check_state("state", args.state, args.x, weight.shape.back()));
  SUREKERN_TRY(check_given("out", args.out));
  SUREKERN_TRY(check_same_type("out", args.out, "x", args.x));
  return check_shape("out", args.out, args.x.shape, "x's shape");
}

template <class T>
Status check_shapes(const Conv1dArgs<T>& args) {
  SUREKERN_TRY(check_given("x", args.x));
  SUREKERN_TRY(check_float("x", args.x));
  SUREKERN_TRY(check_axes("x", args.x, args.x.rank() == 3, "(batch, channels, length)"));
  SUREKERN_TRY(check_filter(args));
  SUREKERN_TRY(check_state("state_out", args.state_out, args.x, args.weight.shape.back()));
  return args.state ? check_shape("state_out", args.state_out, args.state.shape, "state's shape") : Status{};
}

template <class T>
Status check_shapes(const Conv1dUpdateArgs<T>& args) {
  SUREKERN_TRY(check_given("x", args.x));
  SUREKERN_TRY(check_float("x", args.x));
  SUREKERN_TRY(check_axes("x", args.x, args.x.rank() == 2 || args.x.rank() == 3,
                          "(batch, channels) or (batch, channels, steps)"));
  SUREKERN_TRY(check_given("state", args.state));
  return check_filter(args);
}

struct Conv1dProblem {
  enum { kBatch, kChannel, kTime };

  Strided<3> x, out, state, state_out;
  Strided<2> weight;
  Strided<1> bias;
  int64_t batch, channels, length, state_length;
  int width;
  bool silu;
  /// `out` may be `x`, so one thread must walk each channel's whole sequence.
  bool is_update;

  /// The input at time `t`: from the state, or else zero, before the sequence starts.
  template <class T>
  SUREKERN_HOST_DEVICE T input(int64_t sequence, int64_t channel, int64_t t) const {
    if (t >= 0) return *x.at<const T>(sequence, channel, t);
    return state && t >= -state_length ? *state.at<const T>(sequence, channel, state_length + t) : T{};
  }

  /// Reads ahead of what it writes, so `state_out` may be `state`. Outputs that need the old state come
  /// first.
  template <class T>
  SUREKERN_HOST_DEVICE void write_state(int64_t sequence, int64_t channel) const {
    for (int64_t entry = 0; entry < state_length; ++entry) {
      *state_out.at<T>(sequence, channel, entry) = input<T>(sequence, channel, length - state_length + entry);
    }
  }

  /// Whether to walk along time rather than across channels. A few steps do not fill a vector.
  bool walks_along_time() const {
    constexpr int kShortest = 8;
    const bool channels_contiguous = x.strides[kChannel] == 1 && x.strides[kTime] != 1;
    return !is_update && length >= kShortest && !channels_contiguous && out.strides[kTime] == 1;
  }
};

inline Strided<3> sequences_of(Array array) {
  if (array.rank() == 2) {
    array.shape.push_back(1);
    array.strides.push_back(0);
  }
  return Strided<3>(array);
}

template <class T, class Args, class Run>
Status run_convolution(const Args& args, const Array& state_out, bool is_update, Run run) {
  Strided<2> weight(args.weight);
  weight.strides[0] = args.weight.shape[0] > 1 ? args.weight.strides[0] : 0;  // past nn.Conv1d's middle axis
  const Conv1dProblem problem{sequences_of(args.x),
                              sequences_of(args.out),
                              Strided<3>(args.state),
                              Strided<3>(state_out),
                              weight,
                              Strided<1>(args.bias),
                              args.x.shape[0],
                              args.x.shape[1],
                              args.x.rank() == 3 ? args.x.shape[2] : 1,
                              args.state ? args.state.shape[2] : state_out.shape[2],
                              int(args.weight.shape.back()),
                              args.activation == Activation::silu,
                              is_update};
  if (!problem.out && !problem.state_out) return {};
  return dispatch_float<T>(args.x.dtype, [&](auto type) {
    // A window of 4 serves the usual widths with half the registers.
    return dispatch_size<4, kMaxConvWidth>(problem.width,
                                           [&](auto taps) { return run(problem, type, taps); });
  });
}

/// Checks the arguments and, unless there is nothing to write, calls `run(problem, Type<Element>{}, taps)`.
/// Kernels hold a window of `taps` inputs, and skip those that are older than the filter is wide.
template <class T, class Run>
Status run_checked(const Conv1dArgs<T>& args, Run run) {
  const auto check_and_run = [&]() -> Status {
    SUREKERN_TRY(check_shapes(args));
    SUREKERN_TRY(
        check_memory({{"x", args.x}, {"weight", args.weight}, {"bias", args.bias}, {"state", args.state}},
                     {{"out", args.out}, {"state_out", args.state_out, &args.state}}));
    return run_convolution<T>(args, args.state_out, false, run);
  };
  return named(kConvName, check_and_run());
}

template <class T, class Run>
Status run_checked(const Conv1dUpdateArgs<T>& args, Run run) {
  const auto check_and_run = [&]() -> Status {
    SUREKERN_TRY(check_shapes(args));
    SUREKERN_TRY(check_memory({{"x", args.x}, {"weight", args.weight}, {"bias", args.bias}},
                              {{"state", args.state}, {"out", args.out, &args.x}}));
    return run_convolution<T>(args, args.state, true, run);
  };
  return named(kConvUpdateName, check_and_run());
}

}  // namespace detail
}  // namespace surekern
