// Fused attention: out = softmax(scale * q k^T + mask) v, without an array of scores.
//
//   surekern::AttentionArgs<__nv_bfloat16> args;
//   args.q = {q, {batch, length, heads, 128}};
//   args.k = {k, {batch, length, kv_heads, 128}};
//   args.v = {v, {batch, length, kv_heads, 128}};
//   args.causal = true;
//   args.out = {out, {batch, length, heads, 128}};
//   const surekern::Cuda cuda{stream};
//   args.workspace = {scratch, surekern::workspace_bytes(args, cuda)};  // scratch is at least that large
//   if (auto status = surekern::attention(args, cuda); !status) puts(status.message());
//
// `Device` is surekern::Cpu or, under nvcc, surekern::Cuda. For the Hopper kernel, compile with
// -gencode=arch=compute_90a,code=sm_90a; without it, results are right but many times slower.
#pragma once

#include "surekern/fmha/cpu.h"
#ifdef __CUDACC__
#include "surekern/fmha/cuda.cuh"
#endif

namespace surekern {
inline namespace SUREKERN_ISA {

/// A query with no key gives 0, and an lse of -inf. On a GPU, a sequence whose length is out of range gives
/// NaN.
template <class T, class Device>
Status attention(const AttentionArgs<T>& args, Device device) {
  return detail::attend(args, device);
}

}  // namespace SUREKERN_ISA
}  // namespace surekern
