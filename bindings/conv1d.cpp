#include "bind.h"

namespace surekern::binding {
namespace {

Activation parse_activation(const char* function, nb::handle value) {
  const Argument argument{function, "activation"};
  constexpr const char* kChoices = "None, 'silu' or 'swish'";
  if (value.is_none()) return Activation::none;
  if (!nb::isinstance<nb::str>(value)) argument.wrong_kind(value, kChoices);
  const std::string name = nb::borrow<nb::str>(value).c_str();
  if (name != "silu" && name != "swish") argument.wrong_value(" is '", name, "', but must be ", kChoices);
  return Activation::silu;
}

void read_sequences(Call& call, Conv1dArgs<>& args, nb::handle x, nb::handle weight, nb::handle bias,
                    nb::handle activation, nb::handle cu_seqlens, nb::handle state, nb::handle has_state,
                    nb::handle slots, nb::handle rewind, nb::handle slots_out) {
  args.x = call.input("x", x);
  args.weight = call.input("weight", weight);
  args.bias = call.input("bias", bias);
  args.activation = parse_activation(detail::kConvName, activation);
  args.cu_seqlens = call.values("cu_seqlens", cu_seqlens);
  args.state = call.input("state", state);
  args.has_state = call.values("has_state", has_state);
  args.slots = call.values("slots", slots);
  args.rewind = call.values("rewind", rewind);
  args.slots_out = call.values("slots_out", slots_out);
}

size_t convolve(nb::handle stream, nb::handle allocate, nb::handle x, nb::handle weight, nb::handle bias,
                nb::handle activation, nb::handle cu_seqlens, nb::handle state, nb::handle has_state,
                nb::handle slots, nb::handle rewind, nb::handle slots_out, nb::handle return_state,
                nb::handle copies_other_rows, nb::handle out, nb::handle state_out) {
  Call call(detail::kConvName, stream, allocate);
  Conv1dArgs<> args;
  read_sequences(call, args, x, weight, bias, activation, cu_seqlens, state, has_state, slots, rewind,
                 slots_out);
  call.flag("return_state", return_state);
  args.copies_other_rows = call.flag("copies_other_rows", copies_other_rows);
  args.out = call.output("out", out);
  args.state_out = call.output("state_out", state_out);
  call.check_early(detail::Convolution(args));
  return call.run(args, [](const auto& kernels) { return kernels.causal_conv1d; });
}

size_t convolve_backward(nb::handle stream, nb::handle allocate, nb::handle grad_out,
                         nb::handle grad_state_out, nb::handle x, nb::handle weight, nb::handle bias,
                         nb::handle activation, nb::handle cu_seqlens, nb::handle state, nb::handle has_state,
                         nb::handle slots, nb::handle rewind, nb::handle slots_out,
                         nb::handle copies_other_rows, nb::handle grad_x, nb::handle grad_weight,
                         nb::handle grad_bias, nb::handle grad_state) {
  Call call(detail::kConvBackwardName, stream, allocate);
  Conv1dBackwardArgs<> args;
  args.grad_out = call.input("grad_out", grad_out);
  args.grad_state_out = call.input("grad_state_out", grad_state_out);
  read_sequences(call, args, x, weight, bias, activation, cu_seqlens, state, has_state, slots, rewind,
                 slots_out);
  args.copies_other_rows = call.flag("copies_other_rows", copies_other_rows);
  args.grad_x = call.output("grad_x", grad_x);
  args.grad_weight = call.output("grad_weight", grad_weight);
  args.grad_bias = call.output("grad_bias", grad_bias);
  args.grad_state = call.output("grad_state", grad_state);
  call.check_early(args);
  call.add_workspace(args);
  return call.run(args, [](const auto& kernels) { return kernels.causal_conv1d_backward; });
}

size_t update(nb::handle stream, nb::handle allocate, nb::handle x, nb::handle state, nb::handle weight,
              nb::handle bias, nb::handle activation, nb::handle slots, nb::handle rewind, nb::handle out) {
  Call call(detail::kConvUpdateName, stream, allocate);
  Conv1dUpdateArgs<> args;
  args.x = call.input("x", x);
  args.state = call.output("state", state);
  args.weight = call.input("weight", weight);
  args.bias = call.input("bias", bias);
  args.activation = parse_activation(detail::kConvUpdateName, activation);
  args.slots = call.values("slots", slots);
  args.rewind = call.values("rewind", rewind);
  args.out = call.output("out", out);
  call.check_early(detail::Convolution(args));
  return call.run(args, [](const auto& kernels) { return kernels.causal_conv1d_update; });
}

}  // namespace

void bind_conv1d(nb::module_& module) {
  bind(module, detail::kConvName, convolve);
  bind(module, detail::kConvBackwardName, convolve_backward);
  bind(module, detail::kConvUpdateName, update);
}

}  // namespace surekern::binding
