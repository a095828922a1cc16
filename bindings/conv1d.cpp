#include "call.h"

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

size_t convolve(nb::handle stream, nb::handle allocate, nb::handle x, nb::handle weight, nb::handle bias,
                nb::handle activation, nb::handle state, nb::handle return_state, nb::handle out,
                nb::handle state_out) {
  Call call(detail::kConvName, stream, allocate);
  Conv1dArgs<> args;
  args.x = call.input("x", x);
  args.weight = call.input("weight", weight);
  args.bias = call.input("bias", bias);
  args.activation = parse_activation(detail::kConvName, activation);
  args.state = call.input("state", state);
  call.flag("return_state", return_state);
  args.out = call.output("out", out);
  args.state_out = call.output("state_out", state_out);
  call.check_early([&] { return detail::check_shapes(args); });
  return call.run(args, [](const auto& kernels) { return kernels.causal_conv1d; });
}

size_t update(nb::handle stream, nb::handle allocate, nb::handle x, nb::handle state, nb::handle weight,
              nb::handle bias, nb::handle activation, nb::handle out) {
  Call call(detail::kConvUpdateName, stream, allocate);
  Conv1dUpdateArgs<> args;
  args.x = call.input("x", x);
  args.state = call.output("state", state);
  args.weight = call.input("weight", weight);
  args.bias = call.input("bias", bias);
  args.activation = parse_activation(detail::kConvUpdateName, activation);
  args.out = call.output("out", out);
  call.check_early([&] { return detail::check_shapes(args); });
  return call.run(args, [](const auto& kernels) { return kernels.causal_conv1d_update; });
}

}  // namespace

void bind_conv1d(nb::module_& module) {
  bind(module, detail::kConvName, convolve);
  bind(module, detail::kConvUpdateName, update);
}

}  // namespace surekern::binding
