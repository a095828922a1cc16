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
// -gencode=arch=compute_90a,code=sm_90a; without it, an H100 runs the portable kernel at half the speed.
#pragma once

#include "surekern/fmha/append/cpu.h"
#include "surekern/fmha/backward/cpu.h"
#include "surekern/fmha/cpu.h"
#include "surekern/fmha/merge/cpu.h"
#ifdef __CUDACC__
#include "surekern/fmha/append/cuda.cuh"
#include "surekern/fmha/backward/cuda.cuh"
#include "surekern/fmha/cuda.cuh"
#include "surekern/fmha/merge/cuda.cuh"
#endif

namespace surekern {
inline namespace SUREKERN_ISA {

/// A query with no key gives 0, and an lse of -inf. On a GPU, a sequence whose length is out of range gives
/// NaN.
template <class T, class Device>
Status attention(const AttentionArgs<T>& args, Device device) {
  return detail::fmha::attend(args, detail::fmha::kAttention, device);
}

/// For sequences packed end to end, which `cu_seqlens_q` divides. Tokens past its last offset give 0. On a
/// GPU, a bad offset makes every result NaN.
template <class T, class Device>
Status varlen_attention(const AttentionArgs<T>& args, Device device) {
  return detail::fmha::attend(args, detail::fmha::kVarlenAttention, device);
}

/// Over a paged cache, whose table and lengths stay on the device. Set `causal`, which is not the default
/// here. A length of 0 gives 0. On a GPU, a sequence with a length or a used page out of range gives NaN.
template <class T, class Device>
Status paged_attention(const AttentionArgs<T>& args, Device device) {
  return detail::fmha::attend(args, detail::fmha::kPagedAttention, device);
}

/// Stores each sequence's new keys and values at its end in a paged cache. On a GPU, a sequence with a length
/// or a used page out of range stores nothing.
template <class T, class Device>
Status append_kv(const AppendKvArgs<T>& args, Device device) {
  return detail::fmha::append_tokens(args, device);
}

/// Joins the results of the same queries over two disjoint sets of keys.
template <class T, class Device>
Status merge_attention(const MergeAttentionArgs<T>& args, Device device) {
  return detail::fmha::merge(args, device);
}

// The gradients, with the same bits in every run. Padding, and keys that no query sees, get 0.

template <class T, class Device>
Status attention_backward(const AttentionBackwardArgs<T>& args, Device device) {
  return detail::fmha::attend_backward(args, detail::fmha::kAttentionBackward, device);
}

template <class T, class Device>
Status varlen_attention_backward(const AttentionBackwardArgs<T>& args, Device device) {
  return detail::fmha::attend_backward(args, detail::fmha::kVarlenAttentionBackward, device);
}

template <class T, class Device>
Status merge_attention_backward(const MergeAttentionBackwardArgs<T>& args, Device device) {
  return detail::fmha::merge_backward(args, device);
}

}  // namespace SUREKERN_ISA
}  // namespace surekern
