// Arrays that have an entry or a line for each row of the logits: their checks, and how kernels get them.
#pragma once

#include "surekern/core/checks.h"

namespace surekern::detail::topp {

inline constexpr int64_t kMaxVocabulary = 1 << 30;

struct Function {
  const char* name;
};

inline Status check_logits(const Array& logits) {
  SUREKERN_TRY(check_given("logits", logits));
  SUREKERN_TRY(check_float("logits", logits));
  SUREKERN_TRY(check_axes("logits", logits, logits.rank() >= 1, "(..., vocabulary)"));
  if (logits.shape.back() <= kMaxVocabulary) return {};
  return wrong_value("logits has shape ", logits.shape, ", but the largest vocabulary is ", kMaxVocabulary);
}

/// One for all the rows, or one for each, flat or not.
inline bool fits_rows(const Dims& shape, const Dims& rows) {
  return shape.rank() == 0 || shape == Dims{1} || shape == rows || shape == Dims{count_of(rows)};
}

inline Status check_one_a_row(const char* name, const Array& setting, const Dims& rows) {
  if (!setting || fits_rows(setting.shape, rows)) return {};
  return wrong_value(name, " has shape ", setting.shape, ", but must be one number or one a row, ", rows);
}

/// A number's range, or an array's type.
template <class Accepts>
Status check_real_setting(const char* name, const PerRow<float>& setting, Accepts accepts,
                          const char* range) {
  if (setting.array)
    return setting.array.dtype == DType::float64 ? Status{} : check_float(name, setting.array);
  return accepts(setting.number) ? Status{}
                                 : wrong_value(name, " is ", setting.number, ", but must be ", range);
}

/// The same for a count from 0 to `most`, with one a row.
inline Status check_count(const char* name, const PerRow<int64_t>& count, const Dims& rows, int64_t most) {
  SUREKERN_TRY(check_integer(name, count.array));
  SUREKERN_TRY(check_one_a_row(name, count.array, rows));
  if (count.array || (count.number >= 0 && count.number <= most)) return {};
  return wrong_value(name, " is ", count.number, ", but must be from 0 to ", most);
}

/// `counts` is in host memory, or absent.
inline Status check_each_count(const char* name, const Array& counts, int64_t most) {
  return check_each<int64_t>(
      name, counts, [most](int64_t count) { return count >= 0 && count <= most; }, "from 0 to ", most);
}

/// A negative id is padding. `ids` is in host memory, or absent.
inline Status check_each_id(const char* name, const Array& ids, int64_t vocabulary) {
  return check_each<int64_t>(
      name, ids, [vocabulary](int64_t id) { return id < vocabulary; }, "under the vocabulary's size, ",
      vocabulary);
}

inline Status wrong_id(const char* name, int64_t row, int64_t place, int64_t id, int64_t vocabulary) {
  return wrong_value(name, "[", row, ", ", place, "] is ", id, ", but must be under the vocabulary's size, ",
                     vocabulary);
}

/// The first `kLines` arrays have a line for each row, or are absent. The others have an entry.
template <int kCount, int kLines>
struct RowArrays {
  using Offsets = typename Rows<kCount>::Offsets;
  using Sources = const Array* [kCount];

  Rows<kCount> rows;
  /// Each stride is that along a line.
  Strided<1> arrays[kCount];

  /// Those that are null are absent.
  void lay_out(const Dims& shape, const Sources& sources) {
    Dims strides[kCount];
    const Dims* all_strides[kCount];
    for (int number = 0; number < kCount; ++number) {
      all_strides[number] = &strides[number];
      if (!sources[number] || !*sources[number]) continue;
      const Array& array = *sources[number];
      const Dims own = number < kLines ? without_last(array.shape) : array.shape;
      if (count_of(own) != 1)
        strides[number] = own == shape ? array.strides : row_major_strides(shape, array.strides[0]);
      arrays[number] = Strided<1>(array);
    }
    rows = {shape, all_strides};
  }

  template <class T>
  SUREKERN_HOST_DEVICE T* row(int array, const Offsets& offsets) const {
    return static_cast<T*>(arrays[array].data) + offsets.of[array];
  }

  /// A row's entry, or `number` if the array is absent.
  SUREKERN_HOST_DEVICE float real(int array, const Offsets& offsets, float number) const {
    return arrays[array] ? load_float(arrays[array].data, arrays[array].dtype, offsets.of[array]) : number;
  }

  SUREKERN_HOST_DEVICE int64_t integer(int array, const Offsets& offsets, int64_t number) const {
    return arrays[array] ? load_integer(arrays[array].data, arrays[array].dtype, offsets.of[array]) : number;
  }

  /// A row's line, or its entry as a line of one.
  SUREKERN_HOST_DEVICE Strided<1> line(int array, const Offsets& offsets) const {
    Strided<1> own = arrays[array];
    own.data = static_cast<char*>(own.data) + offsets.of[array] * size_of(own.dtype);
    return own;
  }
};

template <class Number>
void take_setting(const PerRow<Number>& setting, Number& number, const Array*& array) {
  number = setting.number;
  array = &setting.array;
}

}  // namespace surekern::detail::topp
