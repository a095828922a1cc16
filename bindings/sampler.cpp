#include "sampler.h"

namespace surekern::binding {
namespace {

size_t words_for(int64_t slots) { return detail::ceil_div(SamplerState::bytes(slots), sizeof(uint64_t)); }

/// Runs `work()`, which waits for the device, with `device` current.
template <class Work>
Status without_gil(DeviceNumber device, Work work) {
  const nb::gil_scoped_release released;
  int previous = 0, ours = 0;
  SUREKERN_TRY(compiled::switch_device(device, previous));
  const Status status = work();
  SUREKERN_TRY(compiled::switch_device(previous, ours));
  return status;
}

}  // namespace

SamplerMemory::SamplerMemory(int64_t slots, DeviceNumber device)
    : device_(device), on_host_(device == kCpu ? words_for(slots) : 0), is_set_(size_t(slots)) {
  if (device != kCpu) {
    require("Sampler",
            without_gil(device, [&] { return compiled::allocate_zeros(on_gpu_, 8 * words_for(slots)); }));
  }
  state_ = SamplerState::in(device == kCpu ? on_host_.data() : on_gpu_, slots);
}

SamplerMemory::~SamplerMemory() {
  if (on_gpu_) (void)without_gil(device_, [&] { return compiled::release_when_idle(on_gpu_); });
}

Status SamplerMemory::before_setup(Cuda cuda) {
  for (const auto& [stream, draw] : last_draws_) SUREKERN_TRY(draw.hold_back(cuda));
  return last_setup_.hold_back(cuda);
}

Status SamplerMemory::after_setup(const SetupArgs& args, Cuda cuda) {
  for (int64_t number = 0; number < args.slots.shape[0]; ++number)
    is_set_[detail::topp::setup_of(args, number).slot] = 1;
  if (device_ == kCpu) return {};
  last_draws_.clear();
  return last_setup_.record(cuda);
}

Status SamplerMemory::before_draws(Cuda cuda) { return last_setup_.hold_back(cuda); }

Status SamplerMemory::after_draws(Cuda cuda) {
  uint64_t id = 0;
  SUREKERN_TRY(compiled::stream_id(cuda, id));
  return last_draws_[id].record(cuda);
}

void SamplerMemory::wait(const char* function) const {
  if (device_ != kCpu) require(function, without_gil(device_, compiled::wait_for_device));
}

nb::typed<nb::dict, nb::str, nb::any> SamplerMemory::inspect(nb::handle slots) const {
  constexpr const char* kName = "Sampler.inspect";
  Call host(kName, nb::none(), nb::none());
  const AnyInput given = host.array("slots", slots, false);
  host.require(detail::check_axes("slots", given, given.rank() == 1, "a list"));
  const auto is_set = [&](int64_t slot) { return slot >= 0 && slot < state_.slots && is_set_[slot]; };
  host.require(detail::check_each<int64_t>("slots", given, is_set, "a slot that has been set up"));

  std::vector<uint64_t> words = snapshot(kName);
  const SamplerState state = SamplerState::in(words.data(), state_.slots);
  nb::dict arrays;
  detail::topp::for_each_array_of_state(state, [&](const char* name, const auto* values) {
    nb::list chosen;
    for (int64_t number = 0; number < given.shape[0]; ++number)
      chosen.append(values[detail::Strided<1>(given).integer(number)]);
    arrays[name] = chosen;
  });
  return arrays;
}

std::vector<int64_t> SamplerMemory::used_slots() const {
  std::vector<int64_t> slots;
  for (int64_t slot = 0; slot < state_.slots; ++slot) {
    if (is_set_[slot]) slots.push_back(slot);
  }
  return slots;
}

void SamplerMemory::resume(const std::vector<int64_t>& slots, const std::vector<float>& top_p,
                           const std::vector<uint32_t>& stream) {
  constexpr const char* kName = "Sampler";
  if (top_p.size() != slots.size() || stream.size() != slots.size())
    require(kName, detail::wrong_value("top_p and stream must have one value a slot"));
  std::vector<uint64_t> words = snapshot(kName);
  const SamplerState state = SamplerState::in(words.data(), state_.slots);
  for (size_t number = 0; number < slots.size(); ++number) {
    const int64_t slot = slots[number];
    if (slot < 0 || slot >= state_.slots || !is_set_[slot])
      require(kName, detail::wrong_value("slot ", slot, " has not been set up"));
    if (!detail::topp::is_probability(top_p[number]))
      require(kName, detail::wrong_value("top_p of slot ", slot, " must be from 0 to 1"));
    state.top_p[slot] = top_p[number];
    state.stream[slot] = stream[number];
  }
  if (device_ == kCpu) {
    std::copy(words.begin(), words.end(), on_host_.begin());
    return;
  }
  require(kName, without_gil(device_, [&]() -> Status {
            SUREKERN_TRY(compiled::copy_bytes(on_gpu_, words.data(), 8 * words.size(), {}));
            return compiled::wait_for({});
          }));
}

std::vector<uint64_t> SamplerMemory::snapshot(const char* function) const {
  if (device_ == kCpu) return on_host_;
  wait(function);
  std::vector<uint64_t> words(words_for(state_.slots));
  require(function, without_gil(device_, [&]() -> Status {
            SUREKERN_TRY(compiled::copy_bytes(words.data(), on_gpu_, 8 * words.size(), {}));
            return compiled::wait_for({});
          }));
  return words;
}

}  // namespace surekern::binding
