// A function of the headers, called from Python with a dictionary of its arguments.
#pragma once

#include <array>
#include <functional>

#include "call.h"

namespace surekern::binding {

/// What an `Args`' list of fields says about one function.
struct Signature {
  const char* name;
  /// Each argument's name, and its `Kind` in Python.
  std::vector<std::pair<const char*, const char*>> fields;
  /// `values` has one for each of `fields`. Returns the bytes of scratch that the call needs.
  std::function<size_t(nb::handle stream, nb::handle allocate, const nb::handle* values)> run;
};

/// Null if there is none.
const Signature* find_signature(const std::string& name);

/// Python's `Arguments`: a value for each field, by name.
using Arguments = nb::typed<nb::dict, nb::str, nb::any>;

class Function {
 public:
  /// In the order of the fields. They are borrowed from the `Arguments`.
  using Values = std::array<nb::handle, detail::kMostFields>;

  /// `flags` ask for optional outputs. Those that are no field are Python's own, and are only checked.
  Function(const std::string& name, const std::vector<std::string>& flags);

  std::vector<std::pair<std::string, std::string>> fields() const { return fields_; }
  const std::vector<nb::object>& keys() const { return keys_; }
  int place_of(const std::string& field) const;
  Values values_in(const Arguments& arguments) const;

  /// `stream` is a CUDA stream's handle, or None for the one that the first array's framework reports.
  /// `allocate(first array, bytes)` returns scratch as an array, and None uses CUDA's own allocator.
  size_t run(nb::handle stream, nb::handle allocate, const Values& values) const;

 private:
  const Signature* signature_;
  std::vector<std::pair<std::string, std::string>> fields_;
  std::vector<nb::object> keys_;
};

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

/// A dictionary finds such a key by its address.
inline nb::object interned(const std::string& name) {
  return checked(PyUnicode_InternFromString(name.c_str()));
}

void bind_shortcut(nb::module_& module);

}  // namespace surekern::binding
