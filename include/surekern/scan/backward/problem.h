// What the gradients of the scans are, for every kernel: see ../problem.h.
//
// A token adds u k to a channel's state s. u is d v, or beta e with the error e = v - decay s . k. With dy
// the output's gradient, times silu(gate) or scale, the gradient ds of the state walks back through the
// tokens:
//
//   ds += dy q                    du = ds . k            w = beta du, or 0 in the selective scan
//   dq += dy s[t]                 dk += u ds - w decay s[t - 1]
//   ds = decay (ds - w k)         d log(decay) = ds . s[t - 1]
//
// Then dv = d du + D dy, or w. And dd = v du + A d log(decay), or dbeta = e du. The states are computed
// again.
#pragma once

#include "surekern/core/state_readers.h"
#include "surekern/scan/problem.h"

namespace surekern::detail::scan {

/// `out` is v's gradient, and `state_out` the new state's, which is read.
struct GradientProblem : ScanProblem {
  Strided<4> grad_out, grad_q, grad_k, grad_gate, grad_state;
  Strided<3> grad_step, grad_beta;
  Strided<2> grad_A, grad_D, grad_bias;
  /// What the scratch depends on. A call that is being traced has no addresses to tell by.
  struct {
    bool state, grad_state_out, grad_state, gate, slots, has_state;
    /// D has a number for each column.
    bool column_skips;
  } given;
  bool copies_other_rows;
  StateReaders readers;

  /// Of all sequences, end to end.
  SUREKERN_HOST_DEVICE int64_t tokens() const { return batch * length; }
  SUREKERN_HOST_DEVICE int group_channels() const { return group_heads * head_size; }
  /// Otherwise each sequence's kernel writes its own row of `grad_state`.
  bool gathers_states() const { return given.grad_state && (given.slots || given.has_state); }
};

}  // namespace surekern::detail::scan
