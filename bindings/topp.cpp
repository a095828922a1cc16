#include "call.h"

namespace surekern::binding {
namespace {

void read_filters(Call& call, FilterArgs<>& args, nb::handle logits, nb::handle temperature, nb::handle top_k,
                  nb::handle top_p, nb::handle min_p) {
  args.logits = call.input("logits", logits);
  args.temperature = call.per_row<float>("temperature", temperature);
  args.top_k = call.per_row<int64_t>("top_k", top_k);
  args.top_p = call.per_row<float>("top_p", top_p);
  args.min_p = call.per_row<float>("min_p", min_p);
}

template <class Args>
void check_early(Call& call, const Args& args) {
  call.check_early([&]() -> Status {
    SUREKERN_TRY(detail::check_shapes(args, call.on_cpu()));
    return detail::check_values(args, call.on_host());
  });
}

size_t draw(nb::handle stream, nb::handle allocate, nb::handle logits, nb::handle temperature,
            nb::handle top_k, nb::handle top_p, nb::handle min_p, nb::handle seed, nb::handle step,
            nb::handle out) {
  Call call(detail::kSampleName, stream, allocate);
  SampleArgs<> args;
  read_filters(call, args, logits, temperature, top_k, top_p, min_p);
  args.seed = call.per_row<uint64_t>("seed", seed);
  args.step = call.per_row<uint64_t>("step", step);
  args.out = call.output("out", out);
  check_early(call, args);
  return call.run(args, [](const auto& kernels) { return kernels.sample; });
}

size_t filter(nb::handle stream, nb::handle allocate, nb::handle logits, nb::handle temperature,
              nb::handle top_k, nb::handle top_p, nb::handle min_p, nb::handle out) {
  Call call(detail::kFilteredProbsName, stream, allocate);
  FilteredProbsArgs<> args;
  read_filters(call, args, logits, temperature, top_k, top_p, min_p);
  args.out = call.output("out", out);
  check_early(call, args);
  return call.run(args, [](const auto& kernels) { return kernels.filtered_probs; });
}

}  // namespace

void bind_topp(nb::module_& module) {
  bind(module, detail::kSampleName, draw);
  bind(module, detail::kFilteredProbsName, filter);
}

}  // namespace surekern::binding
