// Which sequences read each row of a state through `slots`, and whether any writes it.
//
// A row's gradient is its readers' shares, added in order. Linked lists find them in time linear in their
// number. A `Problem` has `slots`, `sequences`, `readers`, and a `sequence(number)` with its rows.
#pragma once

#include "surekern/core/slots.h"

namespace surekern::detail {

/// In scratch memory. False without slots: row r then belongs to sequence r.
struct StateReaders {
  static constexpr int64_t kNone = -1;

  struct Row {
    int64_t first_reader = kNone;
    /// A bool would leave padding, which a wider load might read unwritten.
    int64_t is_written = false;
  };

  Row* rows = nullptr;
  /// For each sequence, the next that reads its row.
  int64_t* next_readers = nullptr;

  StateReaders() = default;
  StateReaders(void* memory, int64_t row_count)
      : rows(static_cast<Row*>(memory)), next_readers(reinterpret_cast<int64_t*>(rows + row_count)) {}

  /// A multiple of 16.
  static size_t bytes(int64_t row_count, int64_t sequences) {
    return round_up<size_t>(sizeof(Row) * size_t(row_count) + sizeof(int64_t) * size_t(sequences), 16);
  }

  SUREKERN_HOST_DEVICE explicit operator bool() const { return rows != nullptr; }

  template <class Problem>
  SUREKERN_HOST_DEVICE Row use_of(int64_t row, const Problem& problem) const {
    if (rows) return rows[row];
    const bool is_own = row < problem.sequences && !problem.sequence(row).is_blank;
    return {is_own ? row : kNone, is_own};
  }
  SUREKERN_HOST_DEVICE int64_t after(int64_t reader) const { return rows ? next_readers[reader] : kNone; }

  /// On the CPU.
  template <class Problem>
  void link(const Problem& problem) const {
    for (int64_t row = 0; row < problem.slots.rows; ++row) rows[row] = {};
    for (int64_t number = problem.sequences - 1; number >= 0; --number) {
      const auto of = problem.sequence(number);
      if (of.is_blank) continue;
      next_readers[number] = rows[of.row].first_reader;
      rows[of.row].first_reader = number;
      if (of.row_out < problem.slots.rows) rows[of.row_out].is_written = true;
    }
  }
};

}  // namespace surekern::detail
