#include "function.h"

#include <algorithm>

namespace surekern::binding {

Function::Function(const std::string& name, const std::vector<std::string>& flags) {
  const auto found = std::find_if(signatures().begin(), signatures().end(),
                                  [&](const Signature& each) { return each.name == name; });
  if (found == signatures().end()) raise(detail::wrong_value("the binding has no function ", name));
  signature_ = &*found;
  fields_.assign(found->fields.begin(), found->fields.end());
  for (const std::string& flag : flags) {
    if (std::none_of(fields_.begin(), fields_.end(), [&](const auto& field) { return field.first == flag; }))
      fields_.emplace_back(flag, "FLAG");
  }
  if (fields_.size() > detail::kMostFields) raise(detail::wrong_value(name, " has more than kMostFields"));
  for (const auto& field : fields_) keys_.push_back(interned(field.first));
}

size_t Function::operator()(nb::handle stream, nb::handle allocate, const nb::dict& arguments) const {
  nb::handle values[detail::kMostFields];
  for (size_t i = 0; i < keys_.size(); ++i) {
    const Argument argument{signature_->name, fields_[i].first.c_str()};
    values[i] = PyDict_GetItemWithError(arguments.ptr(), keys_[i].ptr());
    if (!values[i]) argument.wrong_type(" is in the list of fields, but was not passed on");
    if (i >= signature_->fields.size()) read_flag(argument, values[i]);
  }
  if (arguments.size() != keys_.size())
    raise(detail::wrong_type(signature_->name,
                             ": an argument was passed on that is not in the list of fields"));
  return signature_->run(stream, allocate, values);
}

}  // namespace surekern::binding
