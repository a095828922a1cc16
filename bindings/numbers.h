// From Python's numbers and strings to options.
#pragma once

#include "errors.h"

namespace surekern::binding {

inline bool read_flag(Argument argument, nb::handle value) {
  if (!PyLong_Check(value.ptr())) argument.wrong_kind(value, "True or False");
  return PyObject_IsTrue(value.ptr()) == 1;
}

inline float read_real(Argument argument, nb::handle value) {
  if (!PyFloat_Check(value.ptr()) && !PyLong_Check(value.ptr())) argument.wrong_kind(value, "a number");
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    argument.wrong_value(" is too large for a float");
  }
  return float(number);
}

/// With `wraps`, it may be signed or not.
inline uint64_t read_integer(Argument argument, nb::handle value, bool wraps) {
  if (!PyLong_Check(value.ptr())) argument.wrong_kind(value, "an integer");
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow == 0) return uint64_t(number);
  if (wraps && overflow > 0) {
    const uint64_t large = PyLong_AsUnsignedLongLong(value.ptr());
    if (!PyErr_Occurred()) return large;
    PyErr_Clear();
  }
  argument.wrong_value(" is ", nb::str(value).c_str(), ", but must fit in 64 bits");
}

/// Its place among `names`.
inline int read_choice(Argument argument, nb::handle value, std::initializer_list<const char*> names,
                       const char* wanted) {
  if (!nb::isinstance<nb::str>(value)) argument.wrong_kind(value, wanted);
  for (const char* const& name : names) {
    if (PyUnicode_CompareWithASCIIString(value.ptr(), name) == 0) return int(&name - names.begin());
  }
  argument.wrong_value(" is '", nb::str(value).c_str(), "', but must be ", wanted);
}

}  // namespace surekern::binding
