// Which row of a pool of states each sequence reads, and which it writes.
//
// By default a sequence has the row of its own number. A negative slot is padding: the results are 0, and no
// state changes. On a GPU, a slot past the last row gives NaN, and no state changes.
#pragma once

#include "surekern/core/strided.h"

namespace surekern::detail {

/// The arguments that decide it. Each array may be absent.
struct SlotArgs {
  const Array &state, &state_out, &has_state, &slots, &slots_out;
  int64_t sequences;

  const Array& written_slots() const { return slots_out ? slots_out : slots; }
};

struct Slots {
  Strided<1> read, written, has_state;
  /// Of a pool that is absent, as many as any slot names.
  int64_t rows = INT64_MAX, rows_out = INT64_MAX;

  Slots() = default;
  explicit Slots(const SlotArgs& args)
      : read(args.slots),
        written(args.slots_out),
        has_state(args.has_state),
        rows(args.state ? args.state.shape[0] : INT64_MAX),
        rows_out(args.state_out ? args.state_out.shape[0] : INT64_MAX) {}

  SUREKERN_HOST_DEVICE bool are_given() const { return read || written; }

  struct Use {
    int64_t row, row_out;

    SUREKERN_HOST_DEVICE bool is_padding() const { return (row | row_out) < 0; }
  };

  SUREKERN_HOST_DEVICE Use of(int64_t sequence) const {
    const int64_t row = read ? read.integer(sequence) : sequence;
    return {row, written ? written.integer(sequence) : row};
  }

  SUREKERN_HOST_DEVICE bool is_out_of_range(Use use) const {
    return use.row >= rows || use.row_out >= rows_out;
  }
  /// If not, the sequence starts from zeros.
  SUREKERN_HOST_DEVICE bool continues(int64_t sequence) const {
    return !has_state || has_state.flag(sequence);
  }
};

}  // namespace surekern::detail
