// Binding an operation: for Python, and by name for the shortcut.
#pragma once

#include <map>

#include "call.h"

namespace surekern::binding {

inline constexpr size_t kMostArguments = 32;

/// A bound function, for callers in C++.
struct Kernel {
  size_t arity;
  void (*function)();
  size_t (*run)(void (*function)(), const nb::handle* arguments);
};

/// Filled at import.
inline std::map<std::string, Kernel> kernels_by_name;

template <class Function, size_t... kNumbers>
Kernel as_kernel(Function function, std::index_sequence<kNumbers...>) {
  static_assert(sizeof...(kNumbers) <= kMostArguments);
  return {sizeof...(kNumbers), reinterpret_cast<void (*)()>(function),
          [](void (*erased)(), const nb::handle* arguments) {
            return reinterpret_cast<Function>(erased)(arguments[kNumbers]...);
          }};
}

/// Binds a function whose parameters are all handles, any of which may be None.
template <class... Handles>
void bind(nb::module_& module, const char* name, size_t (*function)(Handles...)) {
  module.def(name, function, (void(sizeof(Handles)), nb::arg().none())...);
  kernels_by_name[name] = as_kernel(function, std::index_sequence_for<Handles...>());
}

void bind_shortcut(nb::module_& module);
void bind_norm(nb::module_& module);
void bind_conv1d(nb::module_& module);
void bind_topp(nb::module_& module);
void bind_fmha(nb::module_& module);

}  // namespace surekern::binding
