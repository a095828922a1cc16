#include "bind.h"

namespace surekern::binding {
namespace {

/// The last parameters of every form of attention, and of their backward passes.
struct Options {
  nb::handle causal, scale, window_left, window_right, softcap, alibi_slopes, sinks;
};

struct Forward : Options {
  using Args = AttentionArgs<>;
  nb::handle batch_invariant, return_lse, out, lse;

  void read(Call& call, Args& args) const {
    args.batch_invariant = call.flag("batch_invariant", batch_invariant);
    call.flag("return_lse", return_lse);
    args.out = call.output("out", out);
    args.lse = call.output("lse", lse);
  }

  template <class Kernels>
  static auto entry(const Kernels& kernels, detail::AttentionKind kind) {
    return kind.paged ? kernels.paged_attention : kind.packed ? kernels.varlen_attention : kernels.attention;
  }
};

struct Backward : Options {
  using Args = AttentionBackwardArgs<>;
  nb::handle out, lse, grad_out, grad_lse, has_other_keys, grad_q, grad_k, grad_v, grad_sinks;

  void read(Call& call, Args& args) const {
    args.out = call.saved("out", out);
    args.lse = call.saved("lse", lse);
    args.grad_out = call.input("grad_out", grad_out);
    args.grad_lse = call.input("grad_lse", grad_lse);
    args.has_other_keys = call.flag("has_other_keys", has_other_keys);
    args.grad_q = call.output("grad_q", grad_q);
    args.grad_k = call.output("grad_k", grad_k);
    args.grad_v = call.output("grad_v", grad_v);
    args.grad_sinks = call.output("grad_sinks", grad_sinks);
  }

  template <class Kernels>
  static auto entry(const Kernels& kernels, detail::AttentionKind kind) {
    return kind.packed ? kernels.varlen_attention_backward : kernels.attention_backward;
  }
};

template <class Direction>
size_t finish(Call& call, typename Direction::Args& args, detail::AttentionKind kind,
              const Direction& options) {
  args.causal = call.flag("causal", options.causal);
  args.scale = call.optional_real("scale", options.scale);
  args.window = {call.optional_integer("window[0]", options.window_left).value_or(-1),
                 call.optional_integer("window[1]", options.window_right).value_or(-1)};
  args.softcap = call.optional_real("softcap", options.softcap).value_or(0);
  args.alibi_slopes = call.values("alibi_slopes", options.alibi_slopes);
  args.sinks = call.values("sinks", options.sinks);
  options.read(call, args);
  args.kernel = attention_kernel();
  call.check_early(args, kind);
  call.add_workspace(args);
  return call.run(args, [kind](const auto& kernels) { return Direction::entry(kernels, kind); });
}

template <class Direction, const detail::AttentionKind& kKind, class... Rest>
size_t attend(nb::handle stream, nb::handle allocate, nb::handle q, nb::handle k, nb::handle v,
              nb::handle q_lens, nb::handle kv_lens, nb::handle kv_starts, nb::handle q_offset,
              nb::handle mask, Rest... options) {
  Call call(kKind.name, stream, allocate);
  typename Direction::Args args;
  args.q = call.input("q", q);
  args.k = call.input("k", k);
  args.v = call.input("v", v);
  args.q_lens = call.values("q_lens", q_lens);
  args.kv_lens = call.values("kv_lens", kv_lens);
  args.kv_starts = call.values("kv_starts", kv_starts);
  args.q_offset = call.per_row<int64_t>("q_offset", q_offset, true);
  args.mask = call.input("mask", mask);
  return finish(call, args, kKind, Direction{options...});
}

template <class Direction, const detail::AttentionKind& kKind, class... Rest>
size_t attend_packed(nb::handle stream, nb::handle allocate, nb::handle q, nb::handle k, nb::handle v,
                     nb::handle cu_seqlens_q, nb::handle cu_seqlens_k, nb::handle max_seqlen_q,
                     Rest... options) {
  Call call(kKind.name, stream, allocate);
  typename Direction::Args args;
  args.q = call.input("q", q);
  args.k = call.input("k", k);
  args.v = call.input("v", v);
  args.cu_seqlens_q = call.values("cu_seqlens_q", cu_seqlens_q);
  args.cu_seqlens_k = call.values("cu_seqlens_k", cu_seqlens_k);
  args.max_seqlen_q = call.optional_integer("max_seqlen_q", max_seqlen_q).value_or(0);
  return finish(call, args, kKind, Direction{options...});
}

template <class... Rest>
size_t attend_paged(nb::handle stream, nb::handle allocate, nb::handle q, nb::handle k_cache,
                    nb::handle v_cache, nb::handle page_table, nb::handle kv_lens, nb::handle cu_seqlens_q,
                    nb::handle max_seqlen_q, nb::handle k_scale, nb::handle v_scale, Rest... options) {
  Call call(detail::kPagedAttention.name, stream, allocate);
  AttentionArgs<> args;
  args.q = call.input("q", q);
  args.k_cache = call.input("k_cache", k_cache);
  args.v_cache = call.input("v_cache", v_cache);
  args.page_table = call.values("page_table", page_table);
  args.kv_lens = call.values("kv_lens", kv_lens);
  args.cu_seqlens_q = call.values("cu_seqlens_q", cu_seqlens_q);
  args.max_seqlen_q = call.optional_integer("max_seqlen_q", max_seqlen_q).value_or(0);
  args.k_scale = call.per_row<float>("k_scale", k_scale, true);
  args.v_scale = call.per_row<float>("v_scale", v_scale, true);
  return finish(call, args, detail::kPagedAttention, Forward{options...});
}

size_t append(nb::handle stream, nb::handle allocate, nb::handle k, nb::handle v, nb::handle k_cache,
              nb::handle v_cache, nb::handle page_table, nb::handle kv_lens, nb::handle cu_seqlens,
              nb::handle k_scale, nb::handle v_scale) {
  Call call(detail::kAppendName, stream, allocate);
  AppendKvArgs<> args;
  args.k = call.input("k", k);
  args.v = call.input("v", v);
  args.k_cache = call.output("k_cache", k_cache);
  args.v_cache = call.output("v_cache", v_cache);
  args.page_table = call.values("page_table", page_table);
  args.kv_lens = call.values("kv_lens", kv_lens);
  args.cu_seqlens = call.values("cu_seqlens", cu_seqlens);
  args.k_scale = call.per_row<float>("k_scale", k_scale, true);
  args.v_scale = call.per_row<float>("v_scale", v_scale, true);
  call.check_early(args);
  return call.run(args, [](const auto& kernels) { return kernels.append_kv; });
}

void read_parts(Call& call, MergeAttentionArgs<>& args, nb::handle out_a, nb::handle lse_a, nb::handle out_b,
                nb::handle lse_b) {
  args.out_a = call.input("out_a", out_a);
  args.lse_a = call.input("lse_a", lse_a);
  args.out_b = call.input("out_b", out_b);
  args.lse_b = call.input("lse_b", lse_b);
}

size_t merge(nb::handle stream, nb::handle allocate, nb::handle out_a, nb::handle lse_a, nb::handle out_b,
             nb::handle lse_b, nb::handle out, nb::handle lse) {
  Call call(detail::kMergeName, stream, allocate);
  MergeAttentionArgs<> args;
  read_parts(call, args, out_a, lse_a, out_b, lse_b);
  args.out = call.output("out", out);
  args.lse = call.output("lse", lse);
  call.check_shapes_early(args);
  return call.run(args, [](const auto& kernels) { return kernels.merge_attention; });
}

size_t merge_backward(nb::handle stream, nb::handle allocate, nb::handle grad_out, nb::handle grad_lse,
                      nb::handle out_a, nb::handle lse_a, nb::handle out_b, nb::handle lse_b,
                      nb::handle grad_out_a, nb::handle grad_lse_a, nb::handle grad_out_b,
                      nb::handle grad_lse_b) {
  Call call(detail::kMergeBackwardName, stream, allocate);
  MergeAttentionBackwardArgs<> args;
  args.grad_out = call.input("grad_out", grad_out);
  args.grad_lse = call.input("grad_lse", grad_lse);
  read_parts(call, args, out_a, lse_a, out_b, lse_b);
  args.grad_out_a = call.output("grad_out_a", grad_out_a);
  args.grad_lse_a = call.output("grad_lse_a", grad_lse_a);
  args.grad_out_b = call.output("grad_out_b", grad_out_b);
  args.grad_lse_b = call.output("grad_lse_b", grad_lse_b);
  call.check_shapes_early(args);
  return call.run(args, [](const auto& kernels) { return kernels.merge_attention_backward; });
}

/// A function gets one parameter for each handle of its direction.
template <size_t>
using Handle = nb::handle;

template <class Direction>
using HandlesOf = std::make_index_sequence<sizeof(Direction) / sizeof(nb::handle)>;

template <size_t... kForward, size_t... kBackward>
void bind_attention(nb::module_& module, std::index_sequence<kForward...>,
                    std::index_sequence<kBackward...>) {
  using namespace detail;
  bind(module, kAttention.name, attend<Forward, kAttention, Handle<kForward>...>);
  bind(module, kVarlenAttention.name, attend_packed<Forward, kVarlenAttention, Handle<kForward>...>);
  bind(module, kPagedAttention.name, attend_paged<Handle<kForward>...>);
  bind(module, kAttentionBackward.name, attend<Backward, kAttentionBackward, Handle<kBackward>...>);
  bind(module, kVarlenAttentionBackward.name,
       attend_packed<Backward, kVarlenAttentionBackward, Handle<kBackward>...>);
}

}  // namespace

void bind_fmha(nb::module_& module) {
  bind_attention(module, HandlesOf<Forward>(), HandlesOf<Backward>());
  bind(module, detail::kAppendName, append);
  bind(module, detail::kMergeName, merge);
  bind(module, detail::kMergeBackwardName, merge_backward);
}

}  // namespace surekern::binding
