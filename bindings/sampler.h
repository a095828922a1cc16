// The memory of a Python `Sampler`, and the order of its calls across streams.
#pragma once

#include <unordered_map>
#include <vector>

#include "call.h"

namespace surekern::binding {

/// Calls on one stream are in order anyway. Across streams, events put each setup after every earlier call,
/// and before every later one. The GIL guards the members.
class SamplerMemory {
 public:
  SamplerMemory(int64_t slots, DeviceNumber device);
  SamplerMemory(const SamplerMemory&) = delete;
  ~SamplerMemory();

  DeviceNumber device() const { return device_; }
  const SamplerState& state() const { return state_; }
  /// In host memory, for checks.
  const uint8_t* is_set() const { return is_set_.data(); }

  /// Each takes the current device's stream, outside a capture.
  Status before_setup(Cuda cuda);
  Status after_setup(const SetupArgs& args, Cuda cuda);
  Status before_draws(Cuda cuda);
  Status after_draws(Cuda cuda);

  /// For every earlier call, and for graph replays on streams unknown here.
  void wait(const char* function) const;
  /// Each of the state's arrays in these slots, as a list, after `wait`.
  nb::typed<nb::dict, nb::str, nb::any> inspect(nb::handle slots) const;
  /// Those that have been set up.
  std::vector<int64_t> used_slots() const;
  /// Writes what a setup cannot: each used slot's decayed top_p, and its stream of the seed. It waits, and is
  /// for a new sampler that nothing draws from yet.
  void resume(const std::vector<int64_t>& slots, const std::vector<float>& top_p,
              const std::vector<uint32_t>& stream);

 private:
  std::vector<uint64_t> snapshot(const char* function) const;

  DeviceNumber device_;
  std::vector<uint64_t> on_host_;
  void* on_gpu_ = nullptr;
  SamplerState state_;
  std::vector<uint8_t> is_set_;
  compiled::Event last_setup_;
  /// Each stream's latest draw since the last setup, by the stream's id: handles are shared and reused.
  std::unordered_map<uint64_t, compiled::Event> last_draws_;
};

}  // namespace surekern::binding
