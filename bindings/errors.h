// From a Status to a Python exception.
#pragma once

#include <nanobind/nanobind.h>

#include "surekern/core/status.h"

namespace surekern::binding {

namespace nb = nanobind;

[[noreturn]] inline void raise(const Status& status) {
  PyObject* type = PyExc_RuntimeError;
  if (status.code() == Status::Code::wrong_type) type = PyExc_TypeError;
  if (status.code() == Status::Code::wrong_value) type = PyExc_ValueError;
  if (status.code() == Status::Code::out_of_memory) type = PyExc_MemoryError;
  PyErr_SetString(type, status.message());
  throw nb::python_error();
}

/// For a status that does not name the function yet.
inline void require(const char* function, const Status& status) {
  if (!status) raise(detail::named(function, status));
}

/// An argument, as an error names it.
struct Argument {
  const char* function;
  const char* name;

  template <class... Parts>
  [[noreturn]] void wrong_type(const Parts&... parts) const {
    raise(detail::wrong_type(function, ": ", name, parts...));
  }

  template <class... Parts>
  [[noreturn]] void wrong_value(const Parts&... parts) const {
    raise(detail::wrong_value(function, ": ", name, parts...));
  }

  [[noreturn]] void wrong_kind(nb::handle value, const char* wanted) const {
    const std::string kind =
        value.is_none() ? "None" : std::string("of type ") + nb::inst_name(value).c_str();
    wrong_type(" is ", kind, ", but must be ", wanted);
  }
};

}  // namespace surekern::binding
