// Runs on Arm the calls that relay.cpp sends, with the kernels that the Python module would choose there.
#include <array>
#include <cstring>
#include <vector>

#include "backends.h"
#include "pipe.h"

using namespace surekern;
using namespace surekern::arm;

/// A region's bytes, as aligned as they were.
struct Copy {
  explicit Copy(FILE* from) {
    receive(from, &original);
    constexpr uintptr_t kAlignment = 256;
    storage.resize(original.bytes + kAlignment);
    data = storage.data() + (original.start - reinterpret_cast<uintptr_t>(storage.data())) % kAlignment;
    receive(from, data, original.bytes);
  }

  Region original;
  std::vector<char> storage;
  char* data;
};

static void serve(const Request& request) {
  std::vector<char> args(request.args_bytes);
  std::vector<Pointer> pointers(request.pointers);
  std::vector<Copy> copies;
  receive(stdin, args.data(), args.size());
  receive(stdin, pointers.data(), pointers.size());
  while (copies.size() < request.regions) copies.emplace_back(stdin);
  for (const auto& [offset, region] : pointers) {
    uintptr_t address;
    std::memcpy(&address, &args[offset], sizeof address);
    address += reinterpret_cast<uintptr_t>(copies[region].data) - copies[region].original.start;
    std::memcpy(&args[offset], &address, sizeof address);
  }

  // Every entry takes the address of its `Args`.
  using Entries = std::array<compiled::Entry<char>, kEntries>;
  Entries entries;
  std::memcpy(static_cast<void*>(&entries), &binding::backends().kernels, sizeof entries);
  const Status status = entries[request.entry].cpu(args[0], request.cpu);

  const Reply reply{status.code(), std::strlen(status.message())};
  send(stdout, &reply);
  send(stdout, status.message(), reply.message_bytes);
  for (const Copy& copy : copies) send(stdout, copy.data, copy.original.bytes);
  std::fflush(stdout);
}

int main() {
  binding::choose_backends();
  const std::string chosen = binding::backends().instruction_set;
  if (chosen != "neon") fail("the instruction set is " + chosen);
  for (Request request; std::fread(&request, sizeof request, 1, stdin) == 1;) serve(request);
}
