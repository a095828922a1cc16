#include "bind.h"

namespace surekern::binding {
namespace {

template <class Entry>
size_t finish(Call& call, const NormArgs<>& args, detail::NormKind kind, Entry entry) {
  call.check_early(args, kind);
  return call.run(args, entry);
}

template <const detail::NormKind& kKind>
size_t add_norm(nb::handle stream, nb::handle allocate, nb::handle x, nb::handle residual, nb::handle weight,
                nb::handle bias, nb::handle eps, nb::handle weight_offset, nb::handle out_scale,
                nb::handle out, nb::handle residual_out) {
  Call call(kKind.name, stream, allocate);
  NormArgs<> args;
  args.x = call.input("x", x);
  if (kKind.adds) args.residual = call.input("residual", residual);
  args.weight = call.input("weight", weight);
  if (!bias.is_none()) args.bias = call.input("bias", bias);
  args.eps = call.real("eps", eps);
  args.weight_offset = call.real("weight_offset", weight_offset);
  if (!out_scale.is_none()) args.out_scale = call.per_row<float>("out_scale", out_scale);
  args.out = call.output("out", out);
  if (kKind.adds) args.residual_out = call.output("residual_out", residual_out);
  return finish(call, args, kKind, [](const auto& kernels) {
    if (kKind.adds) return kKind.centres ? kernels.add_layer_norm : kernels.add_rms_norm;
    return kKind.centres ? kernels.layer_norm : kernels.rms_norm;
  });
}

template <const detail::NormKind& kKind>
size_t norm(nb::handle stream, nb::handle allocate, nb::handle x, nb::handle weight, nb::handle bias,
            nb::handle eps, nb::handle weight_offset, nb::handle out_scale, nb::handle out) {
  return add_norm<kKind>(stream, allocate, x, {}, weight, bias, eps, weight_offset, out_scale, out, {});
}

void read_gated(Call& call, NormArgs<>& args, nb::handle x, nb::handle gate, nb::handle weight,
                nb::handle eps, nb::handle norm_first, nb::handle group_size) {
  args.x = call.input("x", x);
  args.gate = call.input("gate", gate);
  args.weight = call.input("weight", weight);
  args.eps = call.real("eps", eps);
  args.norm_first = call.flag("norm_first", norm_first);
  args.group_size = call.optional_integer("group_size", group_size);
}

size_t gated_norm(nb::handle stream, nb::handle allocate, nb::handle x, nb::handle gate, nb::handle weight,
                  nb::handle eps, nb::handle norm_first, nb::handle group_size, nb::handle out) {
  Call call(detail::kGatedRmsNorm.name, stream, allocate);
  NormArgs<> args;
  read_gated(call, args, x, gate, weight, eps, norm_first, group_size);
  args.out = call.output("out", out);
  return finish(call, args, detail::kGatedRmsNorm,
                [](const auto& kernels) { return kernels.gated_rms_norm; });
}

template <class Entry>
size_t finish(Call& call, NormBackwardArgs<>& args, detail::NormKind kind, Entry entry) {
  call.check_shapes_early(args, kind);
  call.add_workspace(args);
  return call.run(args, entry);
}

/// `input` is x, or the total.
template <const detail::NormKind& kKind>
size_t add_norm_backward(nb::handle stream, nb::handle allocate, nb::handle grad_out,
                         nb::handle grad_residual_out, nb::handle input, nb::handle weight, nb::handle bias,
                         nb::handle eps, nb::handle weight_offset, nb::handle grad_x,
                         nb::handle grad_residual, nb::handle grad_weight, nb::handle grad_bias) {
  Call call(kKind.name, stream, allocate);
  NormBackwardArgs<> args;
  args.grad_out = call.input("grad_out", grad_out);
  if (kKind.adds) {
    args.grad_residual_out = call.input("grad_residual_out", grad_residual_out);
    args.residual_out = call.saved("residual_out", input);
    args.grad_residual = call.output("grad_residual", grad_residual);
  } else {
    args.x = call.input("x", input);
  }
  args.weight = call.input("weight", weight);
  args.bias = call.input("bias", bias);
  args.eps = call.real("eps", eps);
  args.weight_offset = call.real("weight_offset", weight_offset);
  args.grad_x = call.output("grad_x", grad_x);
  args.grad_weight = call.output("grad_weight", grad_weight);
  args.grad_bias = call.output("grad_bias", grad_bias);
  return finish(call, args, kKind, [](const auto& kernels) {
    if (kKind.adds) return kKind.centres ? kernels.add_layer_norm_backward : kernels.add_rms_norm_backward;
    return kKind.centres ? kernels.layer_norm_backward : kernels.rms_norm_backward;
  });
}

template <const detail::NormKind& kKind>
size_t norm_backward(nb::handle stream, nb::handle allocate, nb::handle grad_out, nb::handle x,
                     nb::handle weight, nb::handle bias, nb::handle eps, nb::handle weight_offset,
                     nb::handle grad_x, nb::handle grad_weight, nb::handle grad_bias) {
  return add_norm_backward<kKind>(stream, allocate, grad_out, {}, x, weight, bias, eps, weight_offset, grad_x,
                                  {}, grad_weight, grad_bias);
}

size_t gated_norm_backward(nb::handle stream, nb::handle allocate, nb::handle grad_out, nb::handle x,
                           nb::handle gate, nb::handle weight, nb::handle eps, nb::handle norm_first,
                           nb::handle group_size, nb::handle grad_x, nb::handle grad_gate,
                           nb::handle grad_weight) {
  Call call(detail::kGatedRmsNormBackward.name, stream, allocate);
  NormBackwardArgs<> args;
  args.grad_out = call.input("grad_out", grad_out);
  read_gated(call, args, x, gate, weight, eps, norm_first, group_size);
  args.grad_x = call.output("grad_x", grad_x);
  args.grad_gate = call.output("grad_gate", grad_gate);
  args.grad_weight = call.output("grad_weight", grad_weight);
  return finish(call, args, detail::kGatedRmsNormBackward,
                [](const auto& kernels) { return kernels.gated_rms_norm_backward; });
}

}  // namespace

void bind_norm(nb::module_& module) {
  bind(module, detail::kRmsNorm.name, norm<detail::kRmsNorm>);
  bind(module, detail::kLayerNorm.name, norm<detail::kLayerNorm>);
  bind(module, detail::kAddRmsNorm.name, add_norm<detail::kAddRmsNorm>);
  bind(module, detail::kAddLayerNorm.name, add_norm<detail::kAddLayerNorm>);
  bind(module, detail::kGatedRmsNorm.name, gated_norm);
  bind(module, detail::kRmsNormBackward.name, norm_backward<detail::kRmsNormBackward>);
  bind(module, detail::kLayerNormBackward.name, norm_backward<detail::kLayerNormBackward>);
  bind(module, detail::kAddRmsNormBackward.name, add_norm_backward<detail::kAddRmsNormBackward>);
  bind(module, detail::kAddLayerNormBackward.name, add_norm_backward<detail::kAddLayerNormBackward>);
  bind(module, detail::kGatedRmsNormBackward.name, gated_norm_backward);
}

}  // namespace surekern::binding
