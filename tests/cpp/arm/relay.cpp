// Preloaded into Python on x86-64, this takes the place of the module's CPU kernels, and sends every call to
// server.cpp under qemu. So the Python tests check the NEON kernels without a PyTorch for Arm.
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <cstring>
#include <mutex>
#include <vector>

#include "pipe.h"

namespace surekern::arm {
namespace {

using detail::activation::for_each_field;
using detail::conv1d::for_each_field;
using detail::fmha::for_each_field;
using detail::norm::for_each_field;
using detail::rope::for_each_field;
using detail::topp::for_each_field;

/// Any function of an `Args` lists all its fields. Only the scans' overloads need to be told which kind.
template <class Args, class Visit>
void visit_fields(const Args& args, Visit visit) {
  if constexpr (std::is_same_v<Args, SelectiveScanArgs<>> || std::is_same_v<Args, SelectiveUpdateArgs<>>) {
    for_each_field(args, detail::scan::kSelectiveScan, visit);
  } else if constexpr (std::is_same_v<Args, DeltaRuleArgs<>> || std::is_same_v<Args, DeltaUpdateArgs<>>) {
    for_each_field(args, detail::scan::kGatedDeltaRule, visit);
  } else if constexpr (std::is_same_v<Args, SelectiveScanBackwardArgs<>>) {
    for_each_field(args, detail::scan::kSelectiveScanBackward, visit);
  } else if constexpr (std::is_same_v<Args, DeltaRuleBackwardArgs<>>) {
    for_each_field(args, detail::scan::kGatedDeltaRuleBackward, visit);
  } else {
    for_each_field(args, {}, visit);
  }
}

/// The memory that a call's arguments point to.
struct Memory {
  template <class Args>
  explicit Memory(const Args& args) {
    visit_fields(args, [this](const detail::Field&, const auto& member) { add(member); });
    std::sort(spans_.begin(), spans_.end(), [](const Span& a, const Span& b) { return a.start < b.start; });
    for (const Span& span : spans_) {
      if (regions.empty() || span.start > regions.back().start + regions.back().bytes)
        regions.push_back({span.start, 0});
      Region& region = regions.back();
      region.bytes = std::max(region.bytes, span.start + span.bytes - region.start);
      const size_t offset = static_cast<const char*>(span.pointer) - reinterpret_cast<const char*>(&args);
      pointers.push_back({offset, regions.size() - 1});
    }
  }

  std::vector<Pointer> pointers;
  std::vector<Region> regions;

 private:
  struct Span : Region {
    const void* pointer;
  };

  template <class T>
  void add_block(T* const& pointer, size_t bytes) {
    if (pointer) spans_.push_back({{reinterpret_cast<uintptr_t>(pointer), bytes}, &pointer});
  }

  template <class Member>
  void add(const Member&) {}
  template <class T>
  void add(const View<T>& view) {
    // The server refuses a malformed array before it follows the pointer.
    if (!view || !detail::check_layout("", view) || view.empty()) return;
    const detail::Extent extent(view);
    spans_.push_back({{uintptr_t(extent.first), size_t(extent.last - extent.first + 1)}, &view.data});
  }
  template <class Number>
  void add(const PerRow<Number>& setting) {
    add(setting.array);
  }
  void add(const Workspace& workspace) { add_block(workspace.data, workspace.bytes); }
  void add(const SamplerState& state) {
    detail::topp::for_each_array_of_state(
        state, [&](const char*, auto* const& array) { add_block(array, state.slots * sizeof *array); });
  }

  std::vector<Span> spans_;
};

class Server {
 public:
  Server() {
    unsetenv("LD_PRELOAD");
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) fail("cannot make a pipe");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int stream : {STDIN_FILENO, STDOUT_FILENO})
      posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
    const char* command[] = {"sh", "-c", "exec " SUREKERN_SERVER_COMMAND, nullptr};
    if (posix_spawnp(nullptr, command[0], &actions, nullptr, const_cast<char**>(command), environ))
      fail("cannot start the server");
    close(ends[1]);
    to_ = fdopen(ends[0], "w");
    from_ = fdopen(ends[0], "r");
  }

  /// Tests that never came here would pass as well.
  ~Server() {
    for (size_t entry = 0; entry < kEntries; ++entry) {
      if (!was_called_[entry]) fail("no test has called entry " + std::to_string(entry) + " of `Kernels`");
    }
  }

  Status call(size_t entry, const void* args, size_t args_bytes, const Memory& memory, Cpu cpu) {
    const std::lock_guard lock(mutex_);
    const Request request{entry, args_bytes, memory.pointers.size(), memory.regions.size(), cpu};
    send(to_, &request);
    send(to_, static_cast<const char*>(args), args_bytes);
    send(to_, memory.pointers.data(), memory.pointers.size());
    for (const Region& region : memory.regions) {
      send(to_, &region);
      send(to_, reinterpret_cast<const char*>(region.start), region.bytes);
    }
    std::fflush(to_);

    Reply reply;
    receive(from_, &reply);
    std::string message(reply.message_bytes, ' ');
    receive(from_, message.data(), message.size());
    for (const Region& region : memory.regions) {
      std::vector<char> bytes(region.bytes);
      receive(from_, bytes.data(), bytes.size());
      // An input may be in read-only memory.
      void* const start = reinterpret_cast<void*>(region.start);
      if (std::memcmp(start, bytes.data(), bytes.size())) std::memcpy(start, bytes.data(), bytes.size());
    }
    if (reply.code == Status::Code::ok) was_called_[entry] = true;
    return {reply.code, message};
  }

 private:
  std::mutex mutex_;
  FILE *to_, *from_;
  std::bitset<kEntries> was_called_;
} server;

/// Becomes whichever kind of entry has this place in `Kernels`.
template <size_t kEntry>
struct Relayed {
  template <class Args>
  operator compiled::Entry<Args>() const {
    return {
        [](const Args& args, Cpu cpu) { return server.call(kEntry, &args, sizeof args, Memory(args), cpu); }};
  }
};

template <size_t... kEntry>
void fill(compiled::Kernels& kernels, std::index_sequence<kEntry...>) {
  kernels = {Relayed<kEntry>{}...};
}

}  // namespace
}  // namespace surekern::arm

void surekern_fill_baseline(surekern::compiled::Kernels& kernels) {
  surekern::arm::fill(kernels, std::make_index_sequence<surekern::arm::kEntries>{});
}
void surekern_fill_avx2(surekern::compiled::Kernels& kernels) { surekern_fill_baseline(kernels); }
void surekern_fill_avx512(surekern::compiled::Kernels& kernels) { surekern_fill_baseline(kernels); }
