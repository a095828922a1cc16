// The one list of an `Args`' fields, from which the overlap check and the Python binding follow.
//
// Beside each `Args` is `for_each_field(args, function, visit)`, which calls `visit(Field, member)` for every
// member. The first is the array that decides a call's device. The member's type says what Python may pass.
#pragma once

#include "surekern/core/view.h"

namespace surekern::detail {

/// Of one function. The binding checks this at import.
inline constexpr int kMostFields = 48;

struct Field {
  enum class Access { read, updated, written };
  /// What an array is made of, if Python may pass a list for it.
  enum class List { none, integers, reals };
  /// Functions share an `Args`. A field that belongs to another of them must be left out.
  enum class Use { taken, ignored, refused };

  const char* name;
  Access access;
  List list = List::none;
  Use use = Use::taken;
  bool is_saved = access == Access::read;
  bool takes_none = false;
  const Array* same_as = nullptr;

  Field only_if(bool belongs) const { return with(&Field::use, belongs ? use : Use::refused); }
  /// For a number: Python's None leaves the member's default.
  Field or_none() const { return with(&Field::takes_none, true); }
  /// For an output: the input whose very elements it may be.
  Field may_be(const Array& input) const { return with(&Field::same_as, &input); }
  /// Whether the backward pass reads it. By default it reads the inputs, and not the outputs.
  Field saved(bool is_read_again) const { return with(&Field::is_saved, is_read_again); }

  Field in_backward_pass() const {
    return with(&Field::access, Access::read)
        .with(&Field::use, use == Use::taken && !is_saved ? Use::ignored : use);
  }

 private:
  template <class Value>
  Field with(Value Field::* part, Value value) const {
    Field changed = *this;
    changed.*part = value;
    return changed;
  }
};

inline Field input(const char* name) { return {name, Field::Access::read}; }
inline Field integers(const char* name) { return {name, Field::Access::read, Field::List::integers}; }
inline Field reals(const char* name) { return {name, Field::Access::read, Field::List::reals}; }
inline Field updated(const char* name) { return {name, Field::Access::updated}; }
inline Field output(const char* name) { return {name, Field::Access::written}; }

/// Visits the forward call's fields as its backward pass takes them.
template <class Forward, class Function, class Visit>
void for_each_saved_field(const Forward& args, Function function, Visit visit) {
  for_each_field(args, function,
                 [&](Field field, const auto& member) { visit(field.in_backward_pass(), member); });
}

}  // namespace surekern::detail
