// The checks that every call passes, in order, before anything is written.
//
// A family provides `for_each_field`, `check_shapes` and `check_values` for its `Args`. They are found
// through its `Function`, which names an entry point.
#pragma once

#include <optional>

#include "surekern/core/checks.h"
#include "surekern/core/fields.h"
#include "surekern/core/overlap.h"

namespace surekern::detail {

/// The arrays that a call was given.
class Operands {
 public:
  template <class Args, class Function>
  Operands(const Args& args, Function function) {
    for_each_field(args, function, [this](const Field& field, const auto& member) {
      if (field.use == Field::Use::refused && is_given(member)) foreign_ = field.name;
      const Array* const array = array_in(member);
      if (field.use == Field::Use::taken && array && *array)
        operands_[count_++] = {field.name, array, field.same_as, field.access != Field::Access::read};
    });
  }

  Status check_all_belong() const {
    return foreign_ ? wrong_value(foreign_, " is given, but belongs to another function") : Status{};
  }

  /// Only the CPU reads float64 settings.
  Status check_none_is_float64() const {
    for (const Operand& each : *this) {
      if (each.array->dtype == DType::float64) return check_float(each.name, *each.array);
    }
    return {};
  }

  /// Every array is well formed, and no output shares an element with itself or another array.
  Status check_memory() const {
    Extent extents[kMostFields];
    for (int i = 0; i < count_; ++i) {
      SUREKERN_TRY(check_layout(operands_[i].name, *operands_[i].array));
      extents[i] = operands_[i].array->empty() ? Extent{} : Extent(*operands_[i].array);
    }
    for (int i = 0; i < count_; ++i) {
      if (operands_[i].is_written) SUREKERN_TRY(check_separate(i, extents));
    }
    return {};
  }

 private:
  struct Operand {
    const char* name;
    const Array *array, *same_as;
    bool is_written;
  };

  const Operand* begin() const { return operands_; }
  const Operand* end() const { return operands_ + count_; }

  Status check_separate(int place, const Extent* extents) const {
    const Operand& output = operands_[place];
    const Array& array = *output.array;
    if (overlaps_itself(array)) {
      return wrong_value(output.name, " has shape ", array.shape, " and strides ", array.strides,
                         ", so it overlaps itself and cannot be written");
    }
    for (int i = 0; i < count_; ++i) {
      if (!extents[place].meets(extents[i])) continue;
      const Operand& other = operands_[i];
      const bool may_be_same = output.same_as == other.array;
      if ((other.is_written && i >= place) || (may_be_same && same_elements(array, *other.array))) continue;
      if (share_memory(array, *other.array)) {
        return wrong_value(output.name, " shares memory with ", other.name, ", but must be separate",
                           may_be_same ? " or exactly the same view" : "");
      }
    }
    return {};
  }

  template <class Member>
  static const Array* array_in(const Member&) {
    return nullptr;
  }
  template <class T>
  static const Array* array_in(const View<T>& view) {
    return &view;
  }
  template <class Number>
  static const Array* array_in(const PerRow<Number>& setting) {
    return &setting.array;
  }

  /// A plain number cannot say.
  template <class Member>
  static bool is_given(const Member& member) {
    if constexpr (std::is_same_v<Member, bool> || std::is_base_of_v<Array, Member>) return bool(member);
    return false;
  }
  template <class Number>
  static bool is_given(const std::optional<Number>& option) {
    return option.has_value();
  }
  template <class Number>
  static bool is_given(const PerRow<Number>& setting) {
    return setting.given;
  }

  Operand operands_[kMostFields];
  int count_ = 0;
  const char* foreign_ = nullptr;
};

/// All that needs no address, so that a call which is being traced can be checked too.
template <class Args, class Function>
Status check_without_data(const Args& args, Function function, const Operands& operands, bool on_cpu) {
  SUREKERN_TRY(operands.check_all_belong());
  SUREKERN_TRY(check_shapes(args, function));
  return on_cpu ? Status{} : operands.check_none_is_float64();
}

/// Returns `run()` if the arguments pass. A failure names the function.
template <class Args, class Function, class Device, class Run>
Status if_accepted(const Args& args, Function function, Device, Run run) {
  const auto check_and_run = [&]() -> Status {
    const Operands operands(args, function);
    SUREKERN_TRY(check_without_data(args, function, operands, std::is_same_v<Device, Cpu>));
    SUREKERN_TRY(operands.check_memory());
    SUREKERN_TRY(check_values(args, function, if_on_host<Device>));
    return run();
  };
  return named(function.name, check_and_run());
}

}  // namespace surekern::detail
