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
/// slots in host memory, and `has_state` if that is there too.
inline Status check_row_owners(const SlotArgs& args, const Slots& on_host) {
  std::vector<std::pair<int64_t, int64_t>> owners;
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) {
    if (const Slots::Use use = on_host.of(sequence); !use.is_padding())
      owners.emplace_back(use.row_out, sequence);
  }
  std::sort(owners.begin(), owners.end());
  const char* name = args.slots_out ? "slots_out" : "slots";
  for (size_t i = 1; i < owners.size(); ++i) {
    if (owners[i].first != owners[i - 1].first) continue;
    return wrong_value(name, "[", owners[i - 1].second, "] and ", name, "[", owners[i].second, "] are both ",
                       owners[i].first, ", but a row that is written belongs to one sequence");
  }
  // Without data, as under tracing, both addresses are null.
  const bool in_place = args.state.data && args.state.data == args.state_out.data;
  if (!in_place || !args.slots_out || (args.has_state && !on_host.has_state)) return {};
  for (int64_t reader = 0; reader < args.sequences; ++reader) {
    const Slots::Use use = on_host.of(reader);
    if (use.is_padding() || !on_host.continues(reader)) continue;
    const auto owner =
        std::lower_bound(owners.begin(), owners.end(), std::pair<int64_t, int64_t>(use.row, 0));
    if (owner == owners.end() || owner->first != use.row || owner->second == reader) continue;
    return wrong_value("slots_out[", owner->second, "] is ", use.row, ", but sequence ", reader,
                       " reads that row");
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
      args, Slots({args.state, args.state_out, on_host(args.has_state), slots, written, args.sequences}));
}

}  // namespace surekern::detail
