#include <nanobind/stl/string.h>

#include "bind.h"
#include "sampler.h"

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

/// Python has checked `kind`.
template <class Args>
void read_draws(Call& call, Args& args, nb::handle kind, nb::handle out, nb::handle logprobs) {
  if (!kind.is_none() && nb::cast<std::string>(kind) == "filtered") args.logprobs_kind = Logprobs::filtered;
  args.out = call.output("out", out);
  args.logprobs = call.output("logprobs", logprobs);
}

size_t draw(nb::handle stream, nb::handle allocate, nb::handle logits, nb::handle temperature,
            nb::handle top_k, nb::handle top_p, nb::handle min_p, nb::handle seed, nb::handle step,
            nb::handle kind, nb::handle out, nb::handle logprobs) {
  Call call(detail::kSampleName, stream, allocate);
  SampleArgs<> args;
  read_filters(call, args, logits, temperature, top_k, top_p, min_p);
  args.seed = call.per_row<uint64_t>("seed", seed);
  args.step = call.per_row<uint64_t>("step", step);
  read_draws(call, args, kind, out, logprobs);
  call.check_early(args, call.on_cpu());
  return call.run(args, [](const auto& kernels) { return kernels.sample; });
}

size_t filter(nb::handle stream, nb::handle allocate, nb::handle logits, nb::handle temperature,
              nb::handle top_k, nb::handle top_p, nb::handle min_p, nb::handle out) {
  Call call(detail::kFilteredProbsName, stream, allocate);
  FilteredProbsArgs<> args;
  read_filters(call, args, logits, temperature, top_k, top_p, min_p);
  args.out = call.output("out", out);
  call.check_early(args, call.on_cpu());
  return call.run(args, [](const auto& kernels) { return kernels.filtered_probs; });
}

size_t draw_for_slots(nb::handle stream, nb::handle allocate, nb::handle logits, nb::handle sampler,
                      nb::handle slots, nb::handle kind, nb::handle out, nb::handle logprobs) {
  SamplerMemory& memory = nb::cast<SamplerMemory&>(sampler);
  Call call(detail::kSampleSlotsName, stream, allocate);
  SampleSlotsArgs<> args;
  args.state = memory.state();
  args.logits = call.input("logits", logits);
  // A call without data knows only the kind of device.
  if (call.is_dry() ? call.on_cpu() != (memory.device() == kCpu) : call.device() != memory.device()) {
    call.require(detail::wrong_value("logits is on ", device_name(call.device()), ", but the sampler is on ",
                                     device_name(memory.device())));
  }
  args.slots = call.values("slots", slots);
  read_draws(call, args, kind, out, logprobs);

  const bool is_eager_on_gpu = !call.on_cpu() && !call.is_dry() && !call.is_capturing();
  call.require(detail::check_shapes(args));
  // Lists are checked here. A GPU finds other bad slots itself, and a graph may be captured before its setup.
  const bool checks_slots = args.slots || call.on_cpu() || backends().checks_gpu_values;
  if (checks_slots && (is_eager_on_gpu || call.is_dry())) {
    call.require(detail::check_values(args, call.mirror_of(args.slots), memory.is_set()));
  }
  if (is_eager_on_gpu) call.require(memory.before_draws(call.cuda()));
  call.run(args, [](const auto& kernels) { return kernels.sample_slots; });
  if (is_eager_on_gpu) call.require(memory.after_draws(call.cuda()));
  return 0;
}

using Settings = nb::typed<nb::dict, nb::str, nb::any>;

/// All arrays are on the host.
void set_up(SamplerMemory& memory, nb::handle stream, nb::handle slots, const Settings& settings) {
  Call host(detail::kSetupName, nb::none(), nb::none());
  SetupArgs args;
  args.state = memory.state();
  args.slots = host.input("slots", slots);
  const auto read = [&](const char* name, auto& setting) {
    setting = host.per_row<decltype(setting.number)>(name, nb::object(settings[name]));
  };
  read("temperature", args.temperature);
  read("top_k", args.top_k);
  read("top_p", args.top_p);
  read("min_p", args.min_p);
  read("seed", args.seed);
  read("step", args.step);
  read("top_p_decay", args.top_p_decay);
  read("top_p_min", args.top_p_min);
  read("top_p_reset_id", args.top_p_reset_id);

  Call call(detail::kSetupName, stream, nb::none());
  call.run_on("the sampler", memory.device());
  if (call.is_capturing()) {
    call.require(detail::wrong_value("a CUDA graph would freeze these settings; call it between replays"));
  }
  call.require(memory.before_setup(call.cuda()));
  call.run(args, [](const auto& kernels) { return kernels.setup_slots; });
  call.require(memory.after_setup(args, call.cuda()));
}

/// Each setting's values in the given slots, as lists.
Settings inspect(const SamplerMemory& memory, nb::handle slots) {
  constexpr const char* kName = "Sampler.inspect";
  Call host(kName, nb::none(), nb::none());
  const AnyInput given = host.input("slots", slots);
  host.require(detail::check_axes("slots", given, given.rank() == 1, "a list"));
  const auto is_set = [&](int64_t slot) {
    return slot >= 0 && slot < memory.state().slots && memory.is_set()[slot];
  };
  host.require(detail::check_each<int64_t>("slots", given, is_set, "a slot that has been set up"));

  std::vector<uint64_t> words = memory.snapshot(kName);
  const SamplerState state = SamplerState::in(words.data(), memory.state().slots);
  Settings settings;
  const auto add = [&](const char* name, const auto* values) {
    nb::list chosen;
    for (int64_t number = 0; number < given.shape[0]; ++number)
      chosen.append(values[detail::Strided<1>(given).integer(number)]);
    settings[name] = chosen;
  };
  add("temperature", state.temperature);
  add("top_k", state.top_k);
  add("top_p", state.top_p);
  add("min_p", state.min_p);
  add("seed", state.seed);
  add("step", state.step);
  add("top_p_decay", state.top_p_decay);
  add("top_p_min", state.top_p_min);
  add("top_p_reset_id", state.top_p_reset_id);
  return settings;
}

}  // namespace

void bind_topp(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<SamplerMemory>(module, "SamplerMemory")
      .def(nb::init<int64_t, DeviceNumber>(), "slots"_a, "device"_a)
      .def("setup", set_up, "stream"_a.none(), "slots"_a, "settings"_a)
      .def("inspect", inspect, "slots"_a)
      .def("wait", &SamplerMemory::wait, "function"_a);
  bind(module, "Sampler_sample", draw_for_slots);
  bind(module, detail::kSampleName, draw);
  bind(module, detail::kFilteredProbsName, filter);
}

}  // namespace surekern::binding
