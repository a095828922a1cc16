// What the scans' arguments share: sequences, states and slots, and their checks.
#pragma once

#include "surekern/core/call.h"
#include "surekern/core/slot_checks.h"
#include "surekern/scan/schedule.h"

namespace surekern {

/// A state is (rows, H, P, N) in the selective scan and (rows, H, K, V) in the delta rule. It is float32, or
/// has the type of `out`. Offsets and slots are int32 or int64.
template <class T>
struct ScanSequences {
  View<T> out;          ///< The shape of x or v.
  AnyInput state;       ///< Optional. Zeros by default.
  AnyOutput state_out;  ///< Optional, for the new state. May be state.

  /// Optional: (sequences + 1), rising from 0. Batch and length are then one axis of tokens. Those past the
  /// last offset give 0.
  AnyInput cu_seqlens;
  AnyInput has_state;  ///< Optional: (sequences), also bool. Where it is false, the state reads as zeros.
  /// Optional: (sequences). Each one's row in state, by default its number. A negative one is padding, which
  /// gives 0 and stores nothing.
  AnyInput slots;
  AnyInput slots_out;  ///< Optional: the same for state_out. By default slots.
  /// The rows of state_out that no sequence writes become those of state, which has its shape.
  bool copies_other_rows = false;
  /// A sequence has the same bits in any batch, and when it is cut at multiples of 32 with a float32 state.
  bool batch_invariant = false;
  Workspace workspace;  ///< Of `workspace_bytes`.
};

/// An update's arrays have no length axis, or a few steps on it.
template <class T>
struct ScanSteps {
  View<T> out;      ///< The shape of x or v, which it may be.
  AnyOutput state;  ///< As in ScanSequences. Advanced in place.
  AnyInput slots;   ///< As in ScanSequences.
  /// As there, or (batch, steps): a row for the state after each step. A negative one there stores none.
  AnyInput slots_out;
};

template <class T>
size_t workspace_bytes(const ScanSequences<T>&, Cpu) {
  return 0;
}

namespace detail::scan {

struct Function {
  const char* name;
};

template <class T, class Visit>
void for_each_shared_field(const ScanSequences<T>& args, const Array&, Visit visit) {
  visit(integers("cu_seqlens"), args.cu_seqlens);
  visit(input("state"), args.state);
  visit(integers("has_state"), args.has_state);
  visit(integers("slots"), args.slots);
  visit(integers("slots_out"), args.slots_out);
  visit(input("copies_other_rows"), args.copies_other_rows);
  visit(input("batch_invariant"), args.batch_invariant);
  visit(output("out"), args.out);
  visit(output("state_out").may_be(args.state), args.state_out);
  visit(updated("workspace"), args.workspace);
}

template <class T, class Visit>
void for_each_shared_field(const ScanSteps<T>& args, const Array& values, Visit visit) {
  visit(updated("state"), args.state);
  visit(integers("slots"), args.slots);
  visit(integers("slots_out"), args.slots_out);
  visit(output("out").may_be(values), args.out);
}

/// Either of the above, with the array of values that gives a call its tokens.
class Sequences {
 public:
  const char* name;
  const Array &values, &out, &state, &state_out, &cu_seqlens, &has_state, &slots, &slots_out;
  bool is_update, copies_other_rows = false, is_invariant = true;
  Workspace workspace;

  template <class T>
  Sequences(const ScanSequences<T>& args, const char* values_name, const Array& all_values)
      : name(values_name),
        values(all_values),
        out(args.out),
        state(args.state),
        state_out(args.state_out),
        cu_seqlens(args.cu_seqlens),
        has_state(args.has_state),
        slots(args.slots),
        slots_out(args.slots_out),
        is_update(false),
        copies_other_rows(args.copies_other_rows),
        is_invariant(args.batch_invariant),
        workspace(args.workspace) {}

  template <class T>
  Sequences(const ScanSteps<T>& args, const char* values_name, const Array& all_values)
      : name(values_name),
        values(all_values),
        out(args.out),
        state(args.state),
        state_out(args.state),
        cu_seqlens(kAbsent),
        has_state(kAbsent),
        slots(args.slots),
        slots_out(args.slots_out),
        is_update(true) {}

  int64_t count() const { return cu_seqlens ? cu_seqlens.shape[0] - 1 : values.shape[0]; }
  int64_t length() const { return cu_seqlens ? values.shape[0] : values.rank() == 4 ? values.shape[1] : 1; }
  int64_t heads() const { return values.shape[values.rank() - 2]; }
  bool has_step_slots() const { return is_update && slots_out.rank() == 2; }
  SlotArgs slot_args() const { return {state, state_out, has_state, slots, slots_out, count()}; }

  /// The axes of the tokens, and then these.
  template <class... Sizes>
  Dims for_each_token(Sizes... sizes) const {
    Dims shape = without_last(without_last(values.shape));
    (shape.push_back(sizes), ...);
    return shape;
  }

  /// As (batch, token, ...).
  template <int kRank>
  Strided<kRank> by_token(const Array& array) const {
    Strided<kRank> strided(array);
    if (is_update && values.rank() == 3) std::swap(strided.strides[0], strided.strides[1]);
    return strided;
  }

 private:
  static inline const Array kAbsent;
};

inline Status check_size(const char* name, const Array& array) {
  if (array.shape.back() >= 1 && array.shape.back() <= kMostSize) return {};
  return wrong_value(name, " has shape ", array.shape, ", but its last axis must be from 1 to ", kMostSize);
}

inline Status check_tokens(const Sequences& call) {
  const Array& values = call.values;
  SUREKERN_TRY(check_given(call.name, values));
  SUREKERN_TRY(check_float(call.name, values));
  SUREKERN_TRY(check_offsets_shape("cu_seqlens", call.cu_seqlens));
  if (call.is_update) {
    SUREKERN_TRY(check_axes(call.name, values, values.rank() == 3 || values.rank() == 4,
                            "(batch, heads, size) or (batch, steps, heads, size)"));
  } else if (call.cu_seqlens) {
    SUREKERN_TRY(check_axes(call.name, values, values.rank() == 3,
                            "(tokens, heads, size), because there is cu_seqlens"));
  } else {
    SUREKERN_TRY(check_axes(call.name, values, values.rank() == 4, "(batch, length, heads, size)"));
  }
  SUREKERN_TRY(check_size(call.name, values));
  // Kernels count channels and sequences in 32 bits.
  if (call.heads() < 1 << 21 && call.count() < 1 << 30) return {};
  return wrong_value(call.name, " has shape ", values.shape,
                     ", but must have under 2^21 heads and 2^30 sequences");
}

/// Of the two arrays that a group of heads shares.
inline Status check_keys(const Sequences& call, const char* name, const Array& keys, const char* other_name,
                         const Array& other) {
  for (const auto& [its_name, array] : {std::pair(name, &keys), std::pair(other_name, &other)}) {
    SUREKERN_TRY(check_given(its_name, *array));
    SUREKERN_TRY(check_same_type(its_name, *array, call.name, call.values));
  }
  if (keys.rank() != call.values.rank() || without_last(without_last(keys.shape)) != call.for_each_token()) {
    return wrong_value(name, " has shape ", keys.shape, ", but must have two axes after ", call.name,
                       "'s tokens, ", call.for_each_token());
  }
  SUREKERN_TRY(check_size(name, keys));
  const int64_t groups = keys.shape[keys.rank() - 2];
  if (groups < 1 || call.heads() % groups != 0) {
    return wrong_value(name, " has shape ", keys.shape, ", but its ", groups, " groups must divide ",
                       call.name, "'s ", call.heads(), " heads");
  }
  if (other.shape == keys.shape) return {};
  return wrong_value(other_name, " has shape ", other.shape, ", but ", name, "'s is ", keys.shape);
}

inline Status check_one_a_token_and_head(const Sequences& call, const char* name, const Array& array) {
  SUREKERN_TRY(check_float(name, array));
  return check_shape(name, array, call.for_each_token(call.heads()), "one number for each token and head");
}

inline Status check_state(const Sequences& call, const char* name, const Array& state, const Array& slots,
                          int64_t rows, int64_t columns) {
  if (!state) return {};
  SUREKERN_TRY(check_float(name, state));
  if (state.dtype != DType::float32 && state.dtype != call.values.dtype)
    return wrong_type(name, " is ", state.dtype, ", but must be float32, or ", call.values.dtype, " as ",
                      call.name, " is");
  if (state.rank() != 4 || state.shape != Dims{state.shape[0], call.heads(), rows, columns}) {
    return wrong_value(name, " has shape ", state.shape, ", but must be (rows, ", call.heads(), ", ", rows,
                       ", ", columns, ")");
  }
  return check_rows_of_state(name, state, slots, call.count());
}

/// A head's state is (`rows`, `columns`).
inline Status check_states_and_out(const Sequences& call, int64_t rows, int64_t columns) {
  if (call.has_step_slots()) {
    SUREKERN_TRY(check_integer_a_sequence("slots", call.slots, call.count()));
    SUREKERN_TRY(check_integer("slots_out", call.slots_out));
    SUREKERN_TRY(check_shape("slots_out", call.slots_out, {call.count(), call.length()}, "(batch, steps)"));
  } else {
    SUREKERN_TRY(check_slot_shapes(call.slot_args()));
  }
  if (call.is_update) SUREKERN_TRY(check_given("state", call.state));
  SUREKERN_TRY(check_state(call, "state", call.state, call.slots, rows, columns));
  SUREKERN_TRY(
      check_state(call, "state_out", call.state_out, call.slot_args().written_slots(), rows, columns));
  if (call.copies_other_rows && call.state)
    SUREKERN_TRY(check_shape("state_out", call.state_out, call.state.shape, "state's"));
  if (call.slots_out && !call.state_out)
    return wrong_value("slots_out is given, but there is no state_out to store in");
  SUREKERN_TRY(check_given("out", call.out));
  SUREKERN_TRY(check_same_type("out", call.out, call.name, call.values));
  if (call.out.shape == call.values.shape) return {};
  return wrong_value("out has shape ", call.out.shape, ", but ", call.name, "'s is ", call.values.shape);
}

/// Each rule provides `sequences_of`, `check_shapes` and `describe_problem` for its arguments.
template <class Args, class Which, class OnHost>
Status check_values(const Args& args, Which function, OnHost on_host) {
  const Sequences call = sequences_of(args, function);
  if (call.cu_seqlens)
    SUREKERN_TRY(check_offsets("cu_seqlens", on_host(call.cu_seqlens), call.name, call.length()));
  return check_slot_values(call.slot_args(), on_host);
}

/// All but what is the rule's own.
inline ScanProblem describe_sequences(const Sequences& call, const Array& q, const Array& k) {
  ScanProblem problem{};
  problem.batch = call.cu_seqlens ? 1 : call.count();
  problem.length = call.length();
  problem.sequences = call.count();
  problem.heads = int(call.heads());
  problem.groups = int(k.shape[k.rank() - 2]);
  problem.group_heads = problem.heads / problem.groups;
  problem.head_size = int(call.values.shape.back());
  problem.state_size = int(k.shape.back());
  problem.q = call.by_token<4>(q);
  problem.k = call.by_token<4>(k);
  problem.v = call.by_token<4>(call.values);
  problem.out = call.by_token<4>(call.out);
  problem.state = Strided<4>(call.state);
  problem.state_out = Strided<4>(call.state_out);
  problem.slots = Slots(call.slot_args());
  if (call.has_step_slots()) {
    problem.step_slots = Strided<2>(call.slots_out);
    problem.slots.written = {};
  }
  problem.packing = Packing(call.cu_seqlens, problem.length);
  problem.is_update = call.is_update;
  problem.is_invariant = call.is_invariant;
  return problem;
}

template <class Args, class Which>
size_t gpu_workspace_bytes(const Args& args, Which function) {
  if (!check_shapes(args, function)) return 0;  // the call will say what is wrong
  return ScratchLayout(describe_problem(args, function)).bytes;
}

/// Checks the arguments and, unless there is nothing to write, calls `run(problem, workspace)`.
template <class Args, class Which, class Device, class Run>
Status run_checked(const Args& args, Which function, Device device, Run run) {
  return if_accepted(args, function, device, [&]() -> Status {
    const Sequences call = sequences_of(args, function);
    const ScanProblem problem = describe_problem(args, function);
    if constexpr (std::is_same_v<Device, Cuda>)
      SUREKERN_TRY(check_workspace(call.workspace, ScratchLayout(problem).bytes));
    if (!problem.out && (!problem.state_out || call.has_step_slots())) return {};
    if (call.copies_other_rows && problem.state_out) SUREKERN_TRY(run(problem.state_copy(), nullptr));
    return run(problem, call.workspace.data);
  });
}

}  // namespace detail::scan
}  // namespace surekern
