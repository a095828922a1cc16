// The checks of the arguments in slots.h.
#pragma once

#include <algorithm>
#include <vector>

#include "surekern/core/checks.h"
#include "surekern/core/slots.h"

namespace surekern::detail {

inline Status check_slot_shapes(const SlotArgs& args) {
  const DType flags = args.has_state.dtype;
  SUREKERN_TRY(check_type("has_state", args.has_state,
                          flags == DType::boolean || flags == DType::int32 || flags == DType::int64,
                          "bool, int32 or int64"));
  SUREKERN_TRY(check_one_a_sequence("has_state", args.has_state, args.sequences));
  SUREKERN_TRY(check_integer_a_sequence("slots", args.slots, args.sequences));
  return check_integer_a_sequence("slots_out", args.slots_out, args.sequences);
}

inline Status check_rows_of_state(const char* name, const Array& state, const Array& slots,
                                  int64_t sequences) {
  if (slots || state.shape[0] == sequences) return {};
  return wrong_value(name, " has shape ", state.shape, ", but without slots it needs a row for each of the ",
                     sequences, " sequences");
}

/// A row that one sequence writes is written by no other and, in place, read by no other. `on_host` has the
/// slots in host memory, and `has_state` if that is there too. Its slots_out may have several a sequence.
inline Status check_row_owners(const SlotArgs& args, const SlotArgs& on_host) {
  const bool has_steps = on_host.slots_out.rank() == 2;
  const int64_t steps = has_steps ? on_host.slots_out.shape[1] : 1;
  const Slots slots(on_host);
  const auto row_read = [&](int64_t sequence) {
    return slots.read ? slots.read.integer(sequence) : sequence;
  };
  // Rows, and their places in slots_out.
  std::vector<std::pair<int64_t, int64_t>> owners;
  for (int64_t place = 0; place < args.sequences * steps; ++place) {
    const int64_t sequence = place / steps;
    const int64_t row = has_steps ? Strided<2>(on_host.slots_out).integer(sequence, place % steps)
                                  : slots.of(sequence).row_out;
    if (row >= 0 && row_read(sequence) >= 0) owners.emplace_back(row, place);
  }
  std::sort(owners.begin(), owners.end());
  const auto entry = [&](int64_t place) {
    const std::string step = has_steps ? ", " + std::to_string(place % steps) : "";
    return (args.slots_out ? "slots_out[" : "slots[") + std::to_string(place / steps) + step + "]";
  };
  for (size_t i = 1; i < owners.size(); ++i) {
    if (owners[i].first != owners[i - 1].first) continue;
    return wrong_value(entry(owners[i - 1].second), " and ", entry(owners[i].second), " are both ",
                       owners[i].first, ", but a row that is written belongs to one ",
                       has_steps ? "step" : "sequence");
  }
  // Without data, as under tracing, both addresses are null.
  const bool in_place = args.state.data && args.state.data == args.state_out.data;
  if (!in_place || !args.slots_out || (args.has_state && !on_host.has_state)) return {};
  for (int64_t reader = 0; reader < args.sequences; ++reader) {
    const int64_t row = row_read(reader);
    if ((!has_steps && slots.of(reader).is_padding()) || !slots.continues(reader)) continue;
    const auto owner = std::lower_bound(owners.begin(), owners.end(), std::pair<int64_t, int64_t>(row, 0));
    if (owner == owners.end() || owner->first != row || owner->second / steps == reader) continue;
    return wrong_value(entry(owner->second), " is ", row, ", but sequence ", reader, " reads that row");
  }
  return {};
}

template <class OnHost>
Status check_slot_values(const SlotArgs& args, OnHost on_host) {
  if (!args.written_slots()) return {};
  const Array slots = on_host(args.slots), written = on_host(args.written_slots());
  const auto check_rows = [](const char* name, const Array& rows, const char* state_name,
                             const Array& state) {
    const auto accepts = [&](int64_t row) { return !state || row < state.shape[0]; };
    return check_each<int64_t>(name, rows, accepts, "under ", state_name, "'s number of rows, ",
                               state.shape[0]);
  };
  SUREKERN_TRY(check_rows("slots", slots, "state", args.state));
  SUREKERN_TRY(check_rows(args.slots_out ? "slots_out" : "slots", written, "state_out", args.state_out));
  if (!args.state_out || !written || (args.slots && !slots)) return {};
  return check_row_owners(
      args, {args.state, args.state_out, on_host(args.has_state), slots, written, args.sequences});
}

}  // namespace surekern::detail
