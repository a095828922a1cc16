#include "call.h"

namespace surekern::binding {
namespace {

size_t attend(nb::handle stream, nb::handle allocate, nb::handle q, nb::handle k, nb::handle v,
              nb::handle q_lens, nb::handle kv_lens, nb::handle q_offset, nb::handle mask, nb::handle causal,
              nb::handle scale, nb::handle return_lse, nb::handle out, nb::handle lse) {
  Call call(detail::kAttentionName, stream, allocate);
  AttentionArgs<> args;
  args.q = call.input("q", q);
  args.k = call.input("k", k);
  args.v = call.input("v", v);
  args.q_lens = call.values("q_lens", q_lens);
  args.kv_lens = call.values("kv_lens", kv_lens);
  args.q_offset = call.per_row<int64_t>("q_offset", q_offset, true);
  args.mask = call.input("mask", mask);
  args.causal = call.flag("causal", causal);
  args.scale = call.optional_real("scale", scale);
  call.flag("return_lse", return_lse);
  args.out = call.output("out", out);
  args.lse = call.output("lse", lse);
  call.check_early([&]() -> Status {
    SUREKERN_TRY(detail::check_shapes(args));
    return detail::check_values(args, call.on_host());
  });
  args.workspace =
      call.workspace(call.on_cpu() ? workspace_bytes(args, Cpu{}) : workspace_bytes(args, Cuda{}));
  return call.run(args, [](const auto& kernels) { return kernels.attention; });
}

}  // namespace

void bind_fmha(nb::module_& module) { bind(module, detail::kAttentionName, attend); }

}  // namespace surekern::binding
