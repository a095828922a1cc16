// The arguments of the causal convolution, their checks, and the form in which kernels get them.
#pragma once

#include "surekern/conv1d/problem.h"
#include "surekern/core/call.h"
#include "surekern/core/slot_checks.h"

namespace surekern {

enum class Activation { none, silu };

/// `T` is the type of x, as for NormArgs. A state holds a sequence's last S inputs, newest last. Offsets,
/// slots and rewinds are int32 or int64.
template <class T = void>
struct Conv1dArgs {
  View<const T> x;  ///< (batch, channels, length), or with cu_seqlens (tokens, channels)
  AnyInput weight;  ///< (channels, W) or (channels, 1, W), W from 1 to 8, any float type.
  AnyInput bias;    ///< Optional: (channels), any float type.
  Activation activation = Activation::none;
  View<const T> state;  ///< Optional: (rows, channels, S), S >= W - 1. Zeros by default.
  View<T> state_out;    ///< Optional: (rows, channels, S), for the new state. May be state.
  View<T> out;          ///< x's shape.

  AnyInput cu_seqlens;  ///< Optional: (sequences + 1), rising from 0. Tokens past the last give 0.
  AnyInput has_state;   ///< Optional: (sequences), also bool. Where it is false, the state reads as zeros.
  /// Optional: (sequences). Each one's row in state, by default its number. A negative one is padding, which
  /// gives 0 and stores nothing.
  AnyInput slots;
  AnyInput slots_out;  ///< Optional: the same for state_out. By default slots.
  AnyInput rewind;     ///< Optional: (sequences), from 0 to S - (W - 1). Newest entries to forget first.
  /// The rows of state_out that no sequence writes become those of state, which has its shape.
  bool copies_other_rows = false;
};

template <class T = void>
struct Conv1dUpdateArgs {
  View<const T> x;  ///< (batch, channels) or (batch, channels, steps)
  View<T> state;    ///< (rows, channels, S), S >= W - 1. Advanced in place.
  AnyInput weight;  ///< As in Conv1dArgs.
  AnyInput bias;    ///< As in Conv1dArgs.
  Activation activation = Activation::none;
  View<T> out;  ///< x's shape. May be x.

  AnyInput slots, rewind;  ///< As in Conv1dArgs.
};

namespace detail::conv1d {

struct Function {
  const char* name;
};

inline constexpr Function kCausalConv1d{"causal_conv1d"};
inline constexpr Function kCausalConv1dUpdate{"causal_conv1d_update"};

template <class T, class Visit>
void for_each_field(const Conv1dArgs<T>& args, Function, Visit visit) {
  visit(input("x"), args.x);
  visit(input("weight"), args.weight);
  visit(input("bias"), args.bias);
  visit(input("activation").or_none(), args.activation);
  visit(integers("cu_seqlens"), args.cu_seqlens);
  visit(input("state"), args.state);
  visit(integers("has_state"), args.has_state);
  visit(integers("slots"), args.slots);
  visit(integers("rewind"), args.rewind);
  visit(integers("slots_out"), args.slots_out);
  visit(input("copies_other_rows"), args.copies_other_rows);
  visit(output("out"), args.out);
  visit(output("state_out").may_be(args.state), args.state_out);
}

template <class T, class Visit>
void for_each_field(const Conv1dUpdateArgs<T>& args, Function, Visit visit) {
  visit(input("x"), args.x);
  visit(updated("state"), args.state);
  visit(input("weight"), args.weight);
  visit(input("bias"), args.bias);
  visit(input("activation").or_none(), args.activation);
  visit(integers("slots"), args.slots);
  visit(integers("rewind"), args.rewind);
  visit(output("out").may_be(args.x), args.out);
}

/// The arguments of either function.
struct Convolution {
  const Array &x, &weight, &bias, &state, &state_out, &out;
  const Array &cu_seqlens, &has_state, &slots, &slots_out, &rewind;
  Activation activation;
  bool is_update, copies_other_rows;

  template <class T>
  Convolution(const Conv1dArgs<T>& args)
      : x(args.x),
        weight(args.weight),
        bias(args.bias),
        state(args.state),
        state_out(args.state_out),
        out(args.out),
        cu_seqlens(args.cu_seqlens),
        has_state(args.has_state),
        slots(args.slots),
        slots_out(args.slots_out),
        rewind(args.rewind),
        activation(args.activation),
        is_update(false),
        copies_other_rows(args.copies_other_rows) {}

  template <class T>
  Convolution(const Conv1dUpdateArgs<T>& args)
      : x(args.x),
        weight(args.weight),
        bias(args.bias),
        state(args.state),
        state_out(args.state),
        out(args.out),
        cu_seqlens(kAbsent),
        has_state(kAbsent),
        slots(args.slots),
        slots_out(kAbsent),
        rewind(args.rewind),
        activation(args.activation),
        is_update(true),
        copies_other_rows(false) {}

  int64_t sequences() const { return cu_seqlens ? cu_seqlens.shape[0] - 1 : x.shape[0]; }
  int64_t width() const { return weight.shape.back(); }
  int64_t state_length() const {
    return state ? state.shape[2] : state_out ? state_out.shape[2] : width() - 1;
  }
  SlotArgs slot_args() const { return {state, state_out, has_state, slots, slots_out, sequences()}; }

 private:
  static inline const Array kAbsent;
};

inline Status check_sequences(const Convolution& call) {
  const Array& x = call.x;
  SUREKERN_TRY(check_given("x", x));
  SUREKERN_TRY(check_float("x", x));
  SUREKERN_TRY(check_offsets_shape("cu_seqlens", call.cu_seqlens));
  if (call.is_update) {
    SUREKERN_TRY(
        check_axes("x", x, x.rank() == 2 || x.rank() == 3, "(batch, channels) or (batch, channels, steps)"));
  } else if (call.cu_seqlens) {
    SUREKERN_TRY(check_axes("x", x, x.rank() == 2, "(tokens, channels), because there is cu_seqlens"));
  } else {
    SUREKERN_TRY(check_axes("x", x, x.rank() == 3, "(batch, channels, length)"));
  }
  SUREKERN_TRY(check_slot_shapes(call.slot_args()));
  return check_integer_a_sequence("rewind", call.rewind, call.sequences());
}

inline Status check_filter(const Convolution& call) {
  const Array& weight = call.weight;
  const int64_t channels = call.x.shape[1];
  SUREKERN_TRY(check_given("weight", weight));
  SUREKERN_TRY(check_float("weight", weight));
  SUREKERN_TRY(check_axes("weight", weight,
                          weight.rank() == 2 || (weight.rank() == 3 && weight.shape[1] == 1),
                          "(channels, W) or (channels, 1, W)"));
  if (weight.shape[0] != channels) {
    return wrong_value("weight has shape ", weight.shape, ", but x has ", channels, " channels");
  }
  if (call.width() < 1 || call.width() > kMaxConvWidth) {
    return wrong_value("weight has shape ", weight.shape, ", but its width must be from 1 to ",
                       kMaxConvWidth);
  }
  SUREKERN_TRY(check_float("bias", call.bias));
  if (!call.bias || call.bias.shape == Dims{channels}) return {};
  return wrong_value("bias has shape ", call.bias.shape, ", but x has ", channels, " channels");
}

inline Status check_state(const char* name, const Array& state, const Array& slots, const Convolution& call) {
  if (!state) return {};
  SUREKERN_TRY(check_same_type(name, state, "x", call.x));
  if (state.rank() != 3 || state.shape[1] != call.x.shape[1] || state.shape[2] < call.width() - 1) {
    return wrong_value(name, " has shape ", state.shape, ", but must be (rows, ", call.x.shape[1],
                       ", S): x's channels, and S at least ", call.width() - 1);
  }
  return check_rows_of_state(name, state, slots, call.sequences());
}

inline Status check_inputs(const Convolution& call) {
  SUREKERN_TRY(check_sequences(call));
  SUREKERN_TRY(check_filter(call));
  if (call.is_update) SUREKERN_TRY(check_given("state", call.state));
  SUREKERN_TRY(check_state("state", call.state, call.slots, call));
  SUREKERN_TRY(check_state("state_out", call.state_out, call.slot_args().written_slots(), call));
  if (call.state && call.state_out) {
    Dims wanted = call.state.shape;
    if (!call.copies_other_rows) wanted[0] = call.state_out.shape[0];
    if (call.state_out.shape != wanted) {
      return wrong_value("state_out has shape ", call.state_out.shape, ", but state's is ", call.state.shape);
    }
  }
  return {};
}

inline Status check_shapes(const Convolution& call, Function) {
  SUREKERN_TRY(check_inputs(call));
  if (call.slots_out && !call.state_out)
    return wrong_value("slots_out is given, but there is no state_out to store in");
  SUREKERN_TRY(check_given("out", call.out));
  SUREKERN_TRY(check_same_type("out", call.out, "x", call.x));
  return check_shape("out", call.out, call.x.shape, "x's shape");
}

template <class OnHost>
Status check_values(const Convolution& call, Function, OnHost on_host) {
  if (call.cu_seqlens)
    SUREKERN_TRY(check_offsets("cu_seqlens", on_host(call.cu_seqlens), "x", call.x.shape[0]));
  if (call.rewind) {
    const int64_t most = call.state_length() - (call.width() - 1);
    const auto accepts = [most](int64_t entries) { return entries >= 0 && entries <= most; };
    SUREKERN_TRY(
        check_each<int64_t>("rewind", on_host(call.rewind), accepts, "from 0 to S - (W - 1) = ", most));
  }
  return check_slot_values(call.slot_args(), on_host);
}

/// As (batch, channels, length).
inline Strided<3> sequences_of(const Array& array, bool is_packed) {
  Strided<3> sequences(array);
  if (array.rank() == 3) return sequences;
  const int64_t first = sequences.strides[1];
  sequences.strides[0] = is_packed ? 0 : first;
  sequences.strides[1] = sequences.strides[2];
  sequences.strides[2] = is_packed ? first : 0;
  return sequences;
}

/// As (channels, W), past nn.Conv1d's middle axis.
inline Strided<2> filters_of(const Array& array) {
  Strided<2> filters(array);
  filters.strides[0] = array.shape[0] > 1 ? array.strides[0] : 0;
  return filters;
}

inline Conv1dProblem describe_problem(const Convolution& call) {
  const bool is_packed = bool(call.cu_seqlens);
  Conv1dProblem problem;
  problem.x = sequences_of(call.x, is_packed);
  problem.out = sequences_of(call.out, is_packed);
  problem.state = Strided<3>(call.state);
  problem.state_out = Strided<3>(call.state_out);
  problem.weight = filters_of(call.weight);
  problem.bias = Strided<1>(call.bias);
  problem.slots = Slots(call.slot_args());
  problem.rewind = Strided<1>(call.rewind);
  problem.x_extent = Extent(call.x);
  problem.batch = is_packed ? 1 : call.x.shape[0];
  problem.channels = call.x.shape[1];
  problem.length = is_packed ? call.x.shape[0] : call.x.rank() == 3 ? call.x.shape[2] : 1;
  problem.sequences = call.sequences();
  problem.packing = Packing(call.cu_seqlens, problem.length);
  problem.state_length = call.state_length();
  problem.width = int(call.width());
  problem.silu = call.activation == Activation::silu;
  problem.is_update = call.is_update;
  return problem;
}

/// Calls `run(problem, Type<Element>{}, taps)`. Kernels hold a window of `taps` inputs, and skip those that
/// are older than the filter is wide. A window of 4 serves the usual widths with half the registers.
template <class T, class Problem, class Run>
Status dispatch_convolution(DType dtype, const Problem& problem, Run run) {
  return dispatch_float<T>(dtype, [&](auto type) {
    return dispatch_size<4, kMaxConvWidth>(problem.width,
                                           [&](auto taps) { return run(problem, type, taps); });
  });
}

/// Checks the arguments and, unless there is nothing to write, dispatches to `run`.
template <template <class> class Args, class T, class Device, class Run>
Status run_checked(const Args<T>& args, Function function, Device device, Run run) {
  const Convolution call(args);
  const auto dispatch = [&](const Conv1dProblem& problem) -> Status {
    if (!problem.out && !problem.state_out) return {};
    return dispatch_convolution<T>(call.x.dtype, problem, run);
  };
  return if_accepted(args, function, device, [&]() -> Status {
    const Conv1dProblem problem = describe_problem(call);
    if (call.copies_other_rows && call.state_out) SUREKERN_TRY(dispatch(problem.state_copy()));
    return dispatch(problem);
  });
}

}  // namespace detail::conv1d
}  // namespace surekern
