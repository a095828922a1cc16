// State-space and delta-rule scans: the cores of Mamba, Mamba-2 and Gated DeltaNet.
//
//   surekern::SelectiveScanArgs<__nv_bfloat16> args;
//   args.x = {x, {batch, length, heads, 64}};
//   args.dt = {dt, {batch, length, heads}};
//   args.A = {A, {heads}};
//   args.B = {B, {batch, length, groups, 128}};
//   args.C = {C, {batch, length, groups, 128}};
//   args.dt_softplus = true;
//   args.out = {y, args.x.shape};
//   args.workspace = {scratch, surekern::workspace_bytes(args, surekern::Cuda{})};
//   const surekern::Status status = surekern::selective_scan(args, surekern::Cuda{stream});
//
// `Device` is surekern::Cpu or, under nvcc, surekern::Cuda. On a GPU, a sequence whose slot is out of range
// gives NaN and keeps its state.
#pragma once

#include "surekern/scan/backward/cpu.h"
#include "surekern/scan/cpu.h"
#ifdef __CUDACC__
#include "surekern/scan/backward/cuda.cuh"
#include "surekern/scan/cuda.cuh"
#endif

namespace surekern {
inline namespace SUREKERN_ISA {

/// For each head, with a state S of (P, N):
///
///   d = clamp(softplus(dt + dt_bias), dt_min, dt_max)     each step only if asked for
///   S = exp(d * A) * S + d * outer(x, B)
///   y = (S C + D * x) * silu(gate)
template <class T, class Device>
Status selective_scan(const SelectiveScanArgs<T>& args, Device device) {
  return detail::scan::scan<T>(args, detail::scan::kSelectiveScan, device);
}

/// The same for one step or a few, which advance `state` in place.
template <class T, class Device>
Status selective_state_update(const SelectiveUpdateArgs<T>& args, Device device) {
  return detail::scan::scan<T>(args, detail::scan::kSelectiveStateUpdate, device);
}

/// For each value head, with a state S of (K, V):
///
///   S = exp(g) * S
///   S = S + outer(k, beta * (v - k S))
///   y = scale * q S
template <class T, class Device>
Status gated_delta_rule(const DeltaRuleArgs<T>& args, Device device) {
  return detail::scan::scan<T>(args, detail::scan::kGatedDeltaRule, device);
}

/// The same for one step or a few, which advance `state` in place.
template <class T, class Device>
Status gated_delta_update(const DeltaUpdateArgs<T>& args, Device device) {
  return detail::scan::scan<T>(args, detail::scan::kGatedDeltaUpdate, device);
}

/// The gradients of `selective_scan`: see scan/backward/args.h. They are written, not added to.
template <class T, class Device>
Status selective_scan_backward(const SelectiveScanBackwardArgs<T>& args, Device device) {
  return detail::scan::scan_backward<T>(args, detail::scan::kSelectiveScanBackward, device);
}

/// The same for `gated_delta_rule`.
template <class T, class Device>
Status gated_delta_rule_backward(const DeltaRuleBackwardArgs<T>& args, Device device) {
  return detail::scan::scan_backward<T>(args, detail::scan::kGatedDeltaRuleBackward, device);
}

}  // namespace SUREKERN_ISA
}  // namespace surekern
