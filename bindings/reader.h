// From Python's values to an `Args`, by its list of fields. A member's type says what may be passed for it.
#pragma once

#include "function.h"
#include "sampler.h"

namespace surekern::binding {

using detail::Field;

/// As Python's `Kind` names it, or null for what the binding fills in itself.
template <class Member>
const char* kind_of(const Field& field) {
  if constexpr (std::is_base_of_v<detail::Array, Member>) {
    if (field.access == Field::Access::written) return "OUTPUT";
    if (field.access == Field::Access::updated) return "UPDATED_ARRAY";
    if (field.list == Field::List::none) return "ARRAY";
    return field.list == Field::List::integers ? "INTEGERS" : "REALS";
  } else {
    const std::pair<bool, const char*> kinds[] = {
        {std::is_same_v<Member, PerRow<float>>, "REALS"},
        {std::is_same_v<Member, PerRow<int64_t>>, "INTEGERS"},
        {std::is_same_v<Member, PerRow<uint64_t>>, "COUNTERS"},
        {std::is_same_v<Member, bool>, "FLAG"},
        {std::is_same_v<Member, float> || std::is_same_v<Member, std::optional<float>>, "REAL"},
        {std::is_same_v<Member, int64_t> || std::is_same_v<Member, std::optional<int64_t>>, "INTEGER"},
        {std::is_same_v<Member, SamplerState>, "STATE"},
        {std::is_same_v<Member, Workspace> || std::is_same_v<Member, AttentionKernel>, nullptr}};
    for (const auto& [is_it, kind] : kinds) {
      if (is_it) return kind;
    }
    return "TEXT";  // an enumeration
  }
}

class Reader {
 public:
  template <class Args, class Function>
  Reader(Call& call, Args& args, Function function, const nb::handle* values)
      : call_(call), function_(function.name) {
    for_each_field(args, function, [&](const Field& field, const auto& listed) {
      using Member = std::decay_t<decltype(listed)>;
      Member& member = const_cast<Member&>(listed);
      if constexpr (std::is_same_v<Member, AttentionKernel>) {
        member = attention_kernel();
      } else if constexpr (!std::is_same_v<Member, Workspace>) {
        if (field.use != Field::Use::taken) return;
        const nb::handle value = *values++;
        if (!(field.takes_none && value.is_none())) read(field, value, member);
      }
    });
  }

  /// Whose state has been read.
  SamplerMemory& sampler() const { return *sampler_; }

 private:
  Argument argument(const Field& field) const { return {function_, field.name}; }

  void read(const Field& field, nb::handle value, detail::Array& array) {
    if (field.list != Field::List::none) {
      call_.read_values(field.name, value, array);
    } else {
      call_.read_array(field.name, value, field.access != Field::Access::read, array);
    }
  }

  template <class Number>
  void read(const Field& field, nb::handle value, PerRow<Number>& setting) {
    if (value.is_none()) argument(field).wrong_kind(value, "a number, a list or an array");
    const nb::handle plain = call_.unless_capturing(field.name, value);
    if (PyLong_Check(plain.ptr()) || PyFloat_Check(plain.ptr())) {
      read(field, plain, setting.number);
      setting.given = true;
    } else {
      call_.read_values(field.name, value, setting.array);
      setting.given = bool(setting.array);
    }
  }

  template <class Number>
  void read(const Field& field, nb::handle value, std::optional<Number>& option) {
    read(field, value, option.emplace());
  }

  void read(const Field& field, nb::handle value, bool& flag) { flag = read_flag(argument(field), value); }
  void read(const Field& field, nb::handle value, float& real) { real = read_real(argument(field), value); }
  void read(const Field& field, nb::handle value, int64_t& integer) {
    integer = int64_t(read_integer(argument(field), value, false));
  }
  void read(const Field& field, nb::handle value, uint64_t& counter) {
    counter = read_integer(argument(field), value, true);
  }

  void read(const Field& field, nb::handle value, Activation& activation) {
    read_choice(argument(field), value, {"silu", "swish"}, "None, 'silu' or 'swish'");
    activation = Activation::silu;
  }
  void read(const Field& field, nb::handle value, GateActivation& activation) {
    activation = GateActivation(
        read_choice(argument(field), value, {"silu", "gelu", "gelu_tanh"}, "'silu', 'gelu' or 'gelu_tanh'"));
  }
  void read(const Field& field, nb::handle value, Logprobs& logprobs) {
    logprobs =
        Logprobs(read_choice(argument(field), value, {"raw", "filtered"}, "None, 'raw' or 'filtered'"));
  }

  void read(const Field&, nb::handle value, SamplerState& state) {
    sampler_ = &nb::cast<SamplerMemory&>(value);
    state = sampler_->state();
  }

  Call& call_;
  const char* function_;
  SamplerMemory* sampler_ = nullptr;
};

}  // namespace surekern::binding
