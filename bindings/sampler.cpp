#include "sampler.h"

namespace surekern::binding {
namespace {

size_t words_for(int64_t slots) { return detail::ceil_div(SamplerState::bytes(slots), sizeof(uint64_t)); }

/// Runs `work()` with `device` current.
template <class Work>
Status on_device(DeviceNumber device, Work work) {
  int previous = 0, ours = 0;
  SUREKERN_TRY(compiled::switch_device(device, previous));
  const Status status = work();
  SUREKERN_TRY(compiled::switch_device(previous, ours));
  return status;
}

void require(const char* function, const Status& status) {
  if (!status) raise(detail::named(function, status));
}

}  // namespace

SamplerMemory::SamplerMemory(int64_t slots, DeviceNumber device)
    : device_(device), on_host_(device == kCpu ? words_for(slots) : 0), is_set_(size_t(slots)) {
  if (device != kCpu) {
    require("Sampler",
            on_device(device, [&] { return compiled::allocate_zeros(on_gpu_, 8 * words_for(slots)); }));
  }
  state_ = SamplerState::in(device == kCpu ? on_host_.data() : on_gpu_, slots);
}

SamplerMemory::~SamplerMemory() {
  if (on_gpu_) (void)on_device(device_, [&] { return compiled::release_when_idle(on_gpu_); });
}

Status SamplerMemory::before_setup(Cuda cuda) {
  for (const auto& [stream, draw] : last_draws_) SUREKERN_TRY(draw.hold_back(cuda));
  return last_setup_.hold_back(cuda);
}

Status SamplerMemory::after_setup(const SetupArgs& args, Cuda cuda) {
  for (int64_t number = 0; number < args.slots.shape[0]; ++number)
    is_set_[detail::setup_of(args, number).slot] = 1;
  if (device_ == kCpu) return {};
  last_draws_.clear();
  return last_setup_.record(cuda);
}

Status SamplerMemory::before_draws(Cuda cuda) { return last_setup_.hold_back(cuda); }
Status SamplerMemory::after_draws(Cuda cuda) { return last_draws_[cuda.stream].record(cuda); }

std::vector<uint64_t> SamplerMemory::snapshot(const char* function) const {
  if (device_ == kCpu) return on_host_;
  std::vector<uint64_t> words(words_for(state_.slots));
  require(function, [&] {
    const nb::gil_scoped_release released;
    return on_device(device_, [&]() -> Status {
      SUREKERN_TRY(compiled::wait_for_device());  // graph replays draw too, on streams unknown here
      SUREKERN_TRY(compiled::copy_bytes(words.data(), on_gpu_, 8 * words.size(), {}));
      return compiled::wait_for({});
    });
  }());
  return words;
}

void SamplerMemory::wait_for_setup() const { require(detail::kSampleSlotsName, last_setup_.wait()); }

}  // namespace surekern::binding
