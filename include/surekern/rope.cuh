// Rotary position embedding of queries and keys, optionally after an RMSNorm of each head, rounded once.
//
//   surekern::RopeArgs<__half> args;
//   args.q_out = {q, {tokens, heads, 128}};
//   args.k_out = {k, {tokens, kv_heads, 128}};
//   args.q = args.q_out;  // in place
//   args.k = args.k_out;
//   args.cos = {cos, {most_positions, 64}};
//   args.sin = {sin, {most_positions, 64}};
//   args.positions = {positions, {tokens}};
//   if (auto status = surekern::rope(args, surekern::Cuda{stream}); !status) puts(status.message());
//
// `Device` is surekern::Cpu or, under nvcc, surekern::Cuda. A head has the same bits in any batch and layout.
#pragma once

#include "surekern/rope/backward/cpu.h"
#include "surekern/rope/cpu.h"
#ifdef __CUDACC__
#include "surekern/rope/backward/cuda.cuh"
#include "surekern/rope/cuda.cuh"
#endif

namespace surekern {
inline namespace SUREKERN_ISA {

template <class T, class Device>
Status rope(const RopeArgs<T>& args, Device device) {
  return detail::rope::turn_heads(args, device);
}

/// The gradients of q, k and their weights. They have the same bits in every run.
template <class T, class Device>
Status rope_backward(const RopeBackwardArgs<T>& args, Device device) {
  return detail::rope::turn_heads_backward(args, device);
}

}  // namespace SUREKERN_ISA
}  // namespace surekern
