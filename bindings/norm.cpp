#include "call.h"

namespace surekern::binding {
namespace {

template <const detail::NormKind& kKind>
size_t add_norm(nb::handle stream, nb::handle allocate, nb::handle x, nb::handle residual, nb::handle weight,
                nb::handle bias, nb::handle eps, nb::handle weight_offset, nb::handle out,
                nb::handle residual_out) {
  Call call(kKind.name, stream, allocate);
  NormArgs<> args;
  args.x = call.input("x", x);
  args.residual = call.input("residual", residual);
  args.weight = call.input("weight", weight);
  args.bias = call.input("bias", bias);
  args.eps = call.real("eps", eps);
  args.weight_offset = call.real("weight_offset", weight_offset);
  args.out = call.output("out", out);
  args.residual_out = call.output("residual_out", residual_out);
  call.check_early([&] { return detail::check_shapes(args, kKind); });
  return call.run(args, [](const auto& kernels) {
    if (kKind.adds) return kKind.centres ? kernels.add_layer_norm : kernels.add_rms_norm;
    return kKind.centres ? kernels.layer_norm : kernels.rms_norm;
  });
}

template <const detail::NormKind& kKind>
size_t norm(nb::handle stream, nb::handle allocate, nb::handle x, nb::handle weight, nb::handle bias,
            nb::handle eps, nb::handle weight_offset, nb::handle out) {
  return add_norm<kKind>(stream, allocate, x, nb::none(), weight, bias, eps, weight_offset, out, nb::none());
}

}  // namespace

void bind_norm(nb::module_& module) {
  bind(module, detail::kRmsNorm.name, norm<detail::kRmsNorm>);
  bind(module, detail::kLayerNorm.name, norm<detail::kLayerNorm>);
  bind(module, detail::kAddRmsNorm.name, add_norm<detail::kAddRmsNorm>);
  bind(module, detail::kAddLayerNorm.name, add_norm<detail::kAddLayerNorm>);
}

}  // namespace surekern::binding
