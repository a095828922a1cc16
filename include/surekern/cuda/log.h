// With SUREKERN_LOG=1, each distinct plan prints its kernel and its layout once.
#pragma once

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>

#include "surekern/core/status.h"

namespace surekern::detail {

inline bool logs_plans() {
  static const bool logs = [] {
    const char* const setting = std::getenv("SUREKERN_LOG");
    return setting && *setting && std::string(setting) != "0";
  }();
  return logs;
}

/// From a kernel's symbol to its name and template arguments.
inline std::string readable_name(const char* symbol) {
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  std::string name = demangled ? demangled.get() : symbol;
  for (const std::string noise : {"void ", "surekern::", "detail::"}) {
    for (size_t at; (at = name.find(noise)) != name.npos;) name.erase(at, noise.size());
  }
  return name.substr(0, name.rfind('('));
}

/// The number of blocks follows the batch, so it alone does not make a plan distinct.
[[gnu::cold]] inline void log_plan(const char* symbol, int64_t blocks, unsigned threads, int shared_bytes,
                                   int cluster_blocks) {
  static std::mutex mutex;
  static std::set<std::tuple<std::string, unsigned, int, int>> seen;
  const std::lock_guard lock(mutex);
  if (!seen.emplace(symbol, threads, shared_bytes, cluster_blocks).second) return;
  std::fprintf(stderr, "surekern: %s: %lld blocks of %u threads, %d bytes of shared memory, clusters of %d\n",
               readable_name(symbol).c_str(), static_cast<long long>(blocks), threads, shared_bytes,
               cluster_blocks);
}

}  // namespace surekern::detail
