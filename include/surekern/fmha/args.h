// The arguments of attention, their checks, and the form in which kernels get them.
#pragma once

#include <optional>

#include "surekern/core/checks.h"
#include "surekern/core/strided.h"

namespace surekern {

/// `T` is the type of q, k, v and out, as for NormArgs.
template <class T = void>
struct AttentionArgs {
  View<const T> q;  ///< (batch, Lq, H, D), D from 1 to 512
  View<const T> k;  ///< (batch, Lk, Hk, D); Hk divides H.
  View<const T> v;  ///< (batch, Lk, Hk, Dv), Dv from 1 to 512
  /// Optional: (batch), int32 or int64. Each sequence's length in a right-padded batch.
  AnyInput q_lens, kv_lens;
  /// Query i stands at key position i + q_offset. By default kv_len - q_len.
  PerRow<int64_t> q_offset;
  /// Optional: boolean (true attends) or additive, broadcasting to (batch, H, Lq, Lk).
  AnyInput mask;
  bool causal = false;
  std::optional<float> scale;  ///< By default 1 / sqrt(D).
  View<T> out;                 ///< (batch, Lq, H, Dv)
  AnyOutput lse;               ///< Optional: (batch, Lq, H), float32. The natural log of the denominator.
  Workspace workspace;         ///< At least `workspace_bytes(args, device)`.
};

template <class T>
size_t workspace_bytes(const AttentionArgs<T>&, Cpu) {
  return 0;
}

/// Depends on shapes and options, never on addresses, strides or contents.
template <class T>
size_t workspace_bytes(const AttentionArgs<T>& args, Cuda) {
  // Tiles of unequal cost are handed out through a counter.
  const bool uneven = args.causal || args.q_lens || args.kv_lens;
  return uneven && args.q.dtype != DType::float32 ? 16 : 0;
}

namespace detail {

inline constexpr int kMaxHeadSize = 512;
inline constexpr const char* kAttentionName = "attention";

inline Status check_heads(const char* name, const Array& array, const Array& q) {
  SUREKERN_TRY(check_given(name, array));
  SUREKERN_TRY(check_float(name, array));
  SUREKERN_TRY(check_same_type(name, array, "q", q));
  SUREKERN_TRY(check_axes(name, array, array.rank() == 4, "(batch, length, heads, head size)"));
  if (array.shape[3] >= 1 && array.shape[3] <= kMaxHeadSize) return {};
  return wrong_value(name, " has shape ", array.shape, ", but its head size must be from 1 to ",
                     kMaxHeadSize);
}

inline Status check_one_a_sequence(const char* name, const Array& array, int64_t batch) {
  SUREKERN_TRY(check_integer(name, array));
  if (!array || array.shape == Dims{batch}) return {};
  return wrong_value(name, " has shape ", array.shape, ", but the batch has ", batch, " sequences");
}

inline Status check_mask(const Array& mask, const Dims& scores) {
  if (!mask) return {};
  if (mask.dtype == DType::float64) return check_float("mask", mask);
  SUREKERN_TRY(check_type("mask", mask, mask.dtype == DType::boolean || is_float(mask.dtype),
                          "bool, float16, bfloat16 or float32"));
  bool broadcasts = mask.rank() <= 4;
  for (int axis = 0; broadcasts && axis < mask.rank(); ++axis) {
    broadcasts = mask.shape[axis] == 1 || mask.shape[axis] == scores[4 - mask.rank() + axis];
  }
  if (broadcasts) return {};
  return wrong_value("mask has shape ", mask.shape, ", but must broadcast to (batch, H, Lq, Lk) = ", scores);
}

template <class T>
Status check_shapes(const AttentionArgs<T>& args) {
  SUREKERN_TRY(check_heads("q", args.q, args.q));
  SUREKERN_TRY(check_heads("k", args.k, args.q));
  SUREKERN_TRY(check_heads("v", args.v, args.q));
  const Dims &q = args.q.shape, &k = args.k.shape, &v = args.v.shape;
  if (k[0] != q[0] || k[3] != q[3]) {
    return wrong_value("k has shape ", k, ", but q's batch is ", q[0], " and its head size is ", q[3]);
  }
  if (k[2] == 0 ? q[2] != 0 : q[2] % k[2] != 0) {
    return wrong_value("k has ", k[2], " heads, but that must divide q's ", q[2],
                       " (the axes are batch, length, heads, head size)");
  }
  if (without_last(v) != without_last(k)) {
    return wrong_value("v has shape ", v, ", but k's batch, length and heads are ", without_last(k));
  }

  SUREKERN_TRY(check_one_a_sequence("q_lens", args.q_lens, q[0]));
  SUREKERN_TRY(check_one_a_sequence("kv_lens", args.kv_lens, q[0]));
  const Array& offsets = args.q_offset.array;
  SUREKERN_TRY(offsets.rank() == 0 ? check_integer("q_offset", offsets)
                                   : check_one_a_sequence("q_offset", offsets, q[0]));
  if (args.causal && args.kv_lens && !args.q_lens && !args.q_offset.given && q[1] == k[1] && q[1] > 1) {
    return wrong_value("kv_lens alone is ambiguous when causal and q and k have one length, ", q[1],
                       "; add q_lens=kv_lens for a right-padded batch, or give q_offset");
  }
  SUREKERN_TRY(check_mask(args.mask, {q[0], q[2], q[1], k[1]}));
  if (args.scale) SUREKERN_TRY(check_finite("scale", *args.scale));

  SUREKERN_TRY(check_given("out", args.out));
  SUREKERN_TRY(check_same_type("out", args.out, "q", args.q));
  SUREKERN_TRY(check_shape("out", args.out, {q[0], q[1], q[2], v[3]}, "(batch, Lq, H, Dv)"));
  SUREKERN_TRY(check_type("lse", args.lse, args.lse.dtype == DType::float32, "float32"));
  return check_shape("lse", args.lse, without_last(q), "(batch, Lq, H)");
}

template <class T, class OnHost>
Status check_values(const AttentionArgs<T>& args, OnHost on_host) {
  const auto check_lengths = [&](const char* name, const Array& lengths, int64_t most) {
    const auto accepts = [most](int64_t length) { return length >= 0 && length <= most; };
    return check_each<int64_t>(name, on_host(lengths), accepts, "from 0 to ", most);
  };
  SUREKERN_TRY(check_lengths("q_lens", args.q_lens, args.q.shape[1]));
  return check_lengths("kv_lens", args.kv_lens, args.k.shape[1]);
}

/// One sequence of the batch: the definition of which keys a query sees, for every kernel.
struct Sequence {
  int64_t queries;
  /// No query sees a key from here on. Such keys may hold anything, NaN included.
  int64_t key_end;
  /// Query 0 sees the keys before this, and each later query one more, up to `key_end`.
  int64_t first_query_end;
  /// False if a length is out of range. The sequence then has no queries, and its results are NaN.
  bool valid;

  SUREKERN_HOST_DEVICE int64_t visible_end(int64_t query) const {
    return query < queries ? lesser(key_end, greater<int64_t>(first_query_end + query, 0)) : 0;
  }

  /// The furthest that any query in [first, first + count) sees.
  SUREKERN_HOST_DEVICE int64_t visible_end(int64_t first, int64_t count) const {
    return first < queries ? visible_end(lesser(first + count, queries) - 1) : 0;
  }
};

struct AttentionProblem {
  Strided<4> q, k, v, out, mask;
  Strided<3> lse;
  Strided<1> q_lens, kv_lens, q_offsets;
  int64_t batch, q_length, k_length, heads, kv_heads;
  int head_size, value_size;
  float scale;
  bool causal, has_q_offset;
  int64_t q_offset;

  SUREKERN_HOST_DEVICE Sequence sequence(int64_t index) const {
    const int64_t queries = q_lens ? q_lens.integer(index) : q_length;
    const int64_t keys = kv_lens ? kv_lens.integer(index) : k_length;
    if (queries < 0 || queries > q_length || keys < 0 || keys > k_length) return {0, 0, 0, false};
    if (!causal) return {queries, keys, keys, true};
    const int64_t offset = q_offsets ? q_offsets.integer(index) : has_q_offset ? q_offset : keys - queries;
    // An offset beyond these bounds hides every key, or none, just as the bound does.
    const int64_t bounded = greater(lesser(offset, keys), -queries);
    return {queries, lesser(keys, bounded + queries), bounded + 1, true};
  }

  /// A visible key's score, with the mask applied.
  SUREKERN_HOST_DEVICE float masked(float score, int64_t index, int64_t head, int64_t query,
                                    int64_t key) const {
    if (mask.dtype != DType::boolean) return score + mask.real(index, head, query, key);
    return *mask.at<const uint8_t>(index, head, query, key) ? score : -kInfinity;
  }
};

/// Checks the arguments and, unless there is nothing to write, calls `run(problem, Type<Element>{})`.
template <class T, class Device, class Run>
Status run_checked(const AttentionArgs<T>& args, Device device, Run run) {
  const auto check_and_run = [&]() -> Status {
    SUREKERN_TRY(check_shapes(args));
    SUREKERN_TRY(check_memory({{"q", args.q},
                               {"k", args.k},
                               {"v", args.v},
                               {"q_lens", args.q_lens},
                               {"kv_lens", args.kv_lens},
                               {"q_offset", args.q_offset.array},
                               {"mask", args.mask}},
                              {{"out", args.out}, {"lse", args.lse}}));
    SUREKERN_TRY(check_workspace(args.workspace, workspace_bytes(args, device)));
    if (std::is_same_v<Device, Cpu>) SUREKERN_TRY(check_values(args, already_on_host));
    if (args.out.empty()) return {};
    const Dims &q = args.q.shape, &k = args.k.shape;
    const AttentionProblem problem{Strided<4>(args.q),
                                   Strided<4>(args.k),
                                   Strided<4>(args.v),
                                   Strided<4>(args.out),
                                   Strided<4>(args.mask),
                                   Strided<3>(args.lse),
                                   Strided<1>(args.q_lens),
                                   Strided<1>(args.kv_lens),
                                   Strided<1>(args.q_offset.array),
                                   q[0],
                                   q[1],
                                   k[1],
                                   q[2],
                                   k[2],
                                   int(q[3]),
                                   int(args.v.shape[3]),
                                   args.scale.value_or(float(1 / std::sqrt(double(q[3])))),
                                   args.causal,
                                   args.q_offset.given,
                                   args.q_offset.number};
    return dispatch_float<T>(args.q.dtype, [&](auto type) { return run(problem, type); });
  };
  return named(kAttentionName, check_and_run());
}

}  // namespace detail
}  // namespace surekern
