#include "function.h"

#include <algorithm>
#include <utility>

namespace surekern::binding {

Function::Function(const std::string& name, const std::vector<std::string>& flags)
    : signature_(find_signature(name)) {
  if (!signature_) raise(detail::wrong_value("the binding has no function ", name));
  fields_.assign(signature_->fields.begin(), signature_->fields.end());
  for (const std::string& flag : flags) {
    if (place_of(flag) == int(fields_.size())) fields_.emplace_back(flag, "FLAG");
  }
  if (fields_.size() > detail::kMostFields) raise(detail::wrong_value(name, " has more than kMostFields"));
  for (const auto& field : fields_) keys_.push_back(interned(field.first));
}

int Function::place_of(const std::string& field) const {
  const auto is_it = [&](const auto& each) { return each.first == field; };
  return int(std::find_if(fields_.begin(), fields_.end(), is_it) - fields_.begin());
}

Function::Values Function::values_in(const Arguments& arguments) const {
  Values values;
  // To walk them is quicker than to look each up, and finds all whose names are interned.
  PyObject *name, *value;
  size_t next = 0;
  for (Py_ssize_t position = 0; PyDict_Next(arguments.ptr(), &position, &name, &value);) {
    for (size_t tries = keys_.size(); tries > 0; --tries) {
      const size_t place = std::exchange(next, next + 1 == keys_.size() ? 0 : next + 1);
      if (keys_[place].ptr() != name) continue;
      values[place] = value;
      break;
    }
  }
  for (size_t i = 0; i < keys_.size(); ++i) {
    if (!values[i]) values[i] = PyDict_GetItemWithError(arguments.ptr(), keys_[i].ptr());
    if (!values[i])
      Argument{signature_->name, fields_[i].first.c_str()}.wrong_type(
          " is in the list of fields, but was not passed on");
  }
  if (arguments.size() != keys_.size())
    raise(detail::wrong_type(signature_->name,
                             ": an argument was passed on that is not in the list of fields"));
  return values;
}

size_t Function::run(nb::handle stream, nb::handle allocate, const Values& values) const {
  for (size_t i = signature_->fields.size(); i < fields_.size(); ++i)
    read_flag({signature_->name, fields_[i].first.c_str()}, values[i]);
  return signature_->run(stream, allocate, values.data());
}

}  // namespace surekern::binding
